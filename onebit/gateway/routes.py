"""The engine's routes that onebit must understand, and the dialect of each."""

import re
from dataclasses import dataclass

from onebit.gateway.apis.anthropic import ANTHROPIC
from onebit.gateway.apis.base import Dialect
from onebit.gateway.apis.fields import CHAT_LIMIT_KEYS
from onebit.gateway.apis.ollama.api import OLLAMA
from onebit.gateway.apis.openai import CHAT, COMPLETION, OPENAI
from onebit.gateway.apis.responses import RESPONSES, RESPONSES_LIMIT_KEYS


@dataclass(frozen=True)
class Route:
    dialect: Dialect = OPENAI
    uses_slot: bool = False
    limit_keys: tuple[str, ...] = ()
    """The fields that limit the output, strongest first. Empty for a route that generates no text."""
    last_event: re.Pattern[bytes] | None = None
    """Matches in the last event of a whole stream. A model's text cannot, since quotes and line ends are escaped."""
    gives_vectors: bool = False


_DONE = re.compile(rb"^data: \[DONE\]", re.MULTILINE)
_CHAT = Route(CHAT, True, CHAT_LIMIT_KEYS, _DONE)
_NATIVE = Route(COMPLETION, True, CHAT_LIMIT_KEYS, re.compile(rb'"stop": ?true'))
_RESPONSE_ENDS = re.compile(rb'"type": ?"response\.(completed|incomplete|failed)"')
_COMPUTING_PATHS = ("/rerank", "/reranking", "/audio/transcriptions", "/audio/speech", "/tts", "/systemone")
# A prompt is counted and rendered as it would be sent, so those routes have the same dialect.
_WITH_OR_WITHOUT_V1 = {
    **dict.fromkeys(_COMPUTING_PATHS, Route(uses_slot=True)),
    **dict.fromkeys(("/embedding", "/embeddings"), Route(uses_slot=True, gives_vectors=True)),
    "/chat/completions": _CHAT,
    "/chat/completions/input_tokens": Route(CHAT),
    "/responses": Route(RESPONSES, True, RESPONSES_LIMIT_KEYS, _RESPONSE_ENDS),
    "/responses/input_tokens": Route(RESPONSES),
}
_ROUTES = {
    **{prefix + path: route for path, route in _WITH_OR_WITHOUT_V1.items() for prefix in ("", "/v1")},
    **dict.fromkeys(("/completion", "/completions", "/infill"), _NATIVE),
    "/apply-template": Route(CHAT),
    "/v1/completions": Route(COMPLETION, True, CHAT_LIMIT_KEYS, _DONE),
    "/v1/messages": Route(ANTHROPIC, True, ("max_tokens",), re.compile(rb'"type": ?"message_stop"')),
    "/v1/messages/count_tokens": Route(ANTHROPIC),
    **dict.fromkeys(("/api/chat", "/api/generate"), Route(OLLAMA, True, CHAT_LIMIT_KEYS)),
    **dict.fromkeys(("/api/embed", "/api/embeddings"), Route(OLLAMA, True)),
}
OTHER, _OTHER_OF_OLLAMA = Route(), Route(OLLAMA)


def route_of(method: str, path: str) -> Route:
    if method == "POST" and path in _ROUTES:
        return _ROUTES[path]
    return _OTHER_OF_OLLAMA if path.startswith("/api/") else OTHER
