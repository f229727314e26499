"""Taking what the engine quotes of a request or an answer out of its output."""

import re

_QUOTES = re.compile(
    r"(got exception|unparsed \S+ output|task id = \d+, error|string not as expected|error parsing grammar):"
)
# A quote may run over several lines. It ends at a line with the engine's prefix, or at an abort.
_OWN_LINE = re.compile(
    r"[\d.]+ [DIWE] |(srv|slot) +\S+:|\S+:\d+: GGML_A|terminate called|ggml_\w+: |Memory access fault|radv/"
    r"|HW Exception by GPU|rocBLAS error|ROCm error|:\d:\w+\.cpp *:"
)


class QuoteFilter:
    def __init__(self) -> None:
        self._in_quote = False

    def __call__(self, line: str) -> str | None:
        if self._in_quote and not _OWN_LINE.match(line):
            return None
        quote = _QUOTES.search(line)
        self._in_quote = bool(quote)
        return f"{line[: quote.end()]} [left out]" if quote else line
