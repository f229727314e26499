"""llama-server's errors about a request: which are the client's fault, and keeping their quotes out of the log."""

import re

from onebit.engines.faults import Refusal
from onebit.plan.values import Plan

_NO_TLS = (
    "This engine was built without TLS, so it cannot fetch an https:// address. Send the image or sound "
    "itself, as a data: URL, or install OpenSSL's headers and run `onebit build --cmake LLAMA_OPENSSL=ON`."
)
_BAD_REQUEST = re.compile(
    r"(?:image|audio|video) input is not supported|Failed to parse (?:messages|tools|tool call arguments)"
    r"|Cannot (?:use both json_schema and grammar|specify grammar with tools)|'messages' is required"
    r"|tool(?:s|_choice) param requires --jinja|Failed to download image|Invalid base64 value"
    r"|Unknown reasoning format|JSON schema error"
)
_OTHER_MODE = re.compile(r"This server does not support (embeddings|reranking)")
_TOO_LARGE = re.compile(r"input \((\d+) tokens\) is too large to process.*batch size: (\d+)")
_TEMPLATE_ERROR = re.compile(
    r"(?:While executing .*?\nError: |Jinja Exception: )(?:Jinja Exception: )?(.*)", re.S
)
_QUOTES = re.compile(
    r"(got exception|unparsed \S+ output|task id = \d+, error|string not as expected|error parsing grammar):"
)
# A quote may run over several lines. It ends at a line with the engine's prefix, or at an abort.
_OWN_LINE = re.compile(
    r"[\d.]+ [DIWE] |(srv|slot) +\S+:|\S+:\d+: GGML_A|terminate called|ggml_\w+: |Memory access fault|radv/"
    r"|HW Exception by GPU|rocBLAS error|ROCm error|:\d:\w+\.cpp *:"
)


def refusal(plan: Plan, message: str) -> Refusal | None:
    if lacking := _OTHER_MODE.match(message):
        said = f"{plan.name} is served for {plan.mode}, and not for {lacking[1]}. Ask a model that is, or serve one: "
        said += "onebit tells it by its file, or by --embedding or --reranking."
        return Refusal(said, said)
    if known := _BAD_REQUEST.match(message):
        return Refusal(message, known[0])
    if counts := _TOO_LARGE.match(message):
        # It opens with the engine's own words, which clients look for.
        said = f"input ({counts[1]} tokens) is too large to process. This model takes {counts[2]} at once. Split it."
        return Refusal(said, said)
    if raised := _TEMPLATE_ERROR.match(message.lstrip("\n-")):
        reason, opening = raised[1].strip()[:1000], "The model's chat template refuses this request"
        # A reason that stands in the template word for word holds nothing of the request.
        cause = f"{opening}: {reason}" if reason in (plan.chat_template or "") else f"{opening}."
        return Refusal(f"{opening}: {reason}", cause)
    return Refusal(_NO_TLS, _NO_TLS) if "HTTPS is not supported" in message else None


class QuoteFilter:
    def __init__(self) -> None:
        self._in_quote = False

    def __call__(self, line: str) -> str | None:
        if self._in_quote and not _OWN_LINE.match(line):
            return None
        quote = _QUOTES.search(line)
        self._in_quote = bool(quote)
        return f"{line[: quote.end()]} [left out]" if quote else line
