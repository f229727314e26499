"""The route table. Of the paths in no row, only an engine's own for slots and adapters mean anything: see `SlotApi`."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiohttp import web

from onebit.config.keys import Role
from onebit.gateway import ollama_handlers as ollama
from onebit.gateway import own_handlers as own
from onebit.gateway.apis.anthropic.api import ANTHROPIC
from onebit.gateway.apis.base import ANY_API, Api
from onebit.gateway.apis.chat import CHAT
from onebit.gateway.apis.completions import COMPLETIONS, NATIVE
from onebit.gateway.apis.embeddings import EMBEDDINGS
from onebit.gateway.apis.ollama.api import (
    OLLAMA,
    OLLAMA_CHAT,
    OLLAMA_EMBED,
    OLLAMA_GENERATE,
    OLLAMA_OLD_EMBED,
)
from onebit.gateway.apis.responses.api import RESPONSES
from onebit.gateway.apis.speech import SPEECH
from onebit.gateway.call import Call
from onebit.gateway.own_handlers import Context, relay
from onebit.scheduler.request import Task

Handler = Callable[[Context, Call], Awaitable[web.StreamResponse | dict[str, Any]]]
"""A dict is sent as JSON."""
_NOT_POST, _ANY = "GET OTHER", "GET POST OTHER"
_METHODS = {"GET": "GET", "HEAD": "GET", "POST": "POST", "OPTIONS": "OPTIONS"}


@dataclass(frozen=True)
class Route:
    methods: str
    """Of GET, which includes HEAD, POST, OPTIONS and OTHER."""
    paths: str
    """One that ends in `*` matches all that begin so. An exact path wins, and then the earliest row."""
    handler: Handler
    role: Role
    """The lowest role that may call it."""
    api: Api = ANY_API
    task: Task | None = None
    """None for a route that takes no slot."""
    purpose: str | None = None
    """What sort of model it asks, for a request that names none."""
    loads_model: bool = False


def _of_model(
    paths: str, api: Api, task: Task | None, purpose: str = "chat", handler: Handler = relay
) -> Route:
    return Route("POST", paths, handler, Role.USER, api, task, purpose, loads_model=True)


ROUTES = (
    _of_model("/v1/chat/completions /chat/completions", CHAT, Task.GENERATE),
    _of_model("/v1/responses /responses", RESPONSES, Task.GENERATE),
    _of_model("/v1/messages", ANTHROPIC, Task.GENERATE),
    _of_model("/v1/completions", COMPLETIONS, Task.GENERATE),
    _of_model("/completion /completions", NATIVE, Task.GENERATE),
    _of_model("/infill", NATIVE, Task.GENERATE, "editor"),
    _of_model("/v1/embeddings", EMBEDDINGS, Task.EMBED, "embedding"),
    _of_model("/embeddings /v1/embedding /embedding", ANY_API, Task.EMBED, "embedding"),
    _of_model("/v1/rerank /rerank /v1/reranking /reranking", ANY_API, Task.SCORE, "reranking"),
    _of_model("/v1/systemone /systemone", ANY_API, Task.SCORE),
    _of_model("/v1/audio/transcriptions /audio/transcriptions", ANY_API, Task.AUDIO, "transcription"),
    _of_model("/v1/audio/speech /audio/speech /v1/tts /tts", SPEECH, Task.AUDIO, "speech"),
    # A prompt is counted and rendered as it would be sent, so these are adapted too.
    _of_model("/v1/chat/completions/input_tokens /chat/completions/input_tokens", CHAT, None),
    Route("POST", "/apply-template", relay, Role.ADMIN, CHAT, purpose="chat", loads_model=True),
    _of_model("/v1/responses/input_tokens /responses/input_tokens", RESPONSES, None),
    _of_model("/v1/messages/count_tokens", ANTHROPIC, None),
    # Ollama's
    _of_model("/api/chat", OLLAMA_CHAT, Task.GENERATE, "chat", ollama.generate),
    _of_model("/api/generate", OLLAMA_GENERATE, Task.GENERATE, "chat", ollama.generate),
    _of_model("/api/embed", OLLAMA_EMBED, Task.EMBED, "embedding", ollama.embed),
    _of_model("/api/embeddings", OLLAMA_OLD_EMBED, Task.EMBED, "embedding", ollama.embed),
    Route("GET", "/api/version", ollama.version, Role.USER, OLLAMA),
    Route("GET", "/api/tags", ollama.tags, Role.USER, OLLAMA),
    Route("GET", "/api/ps", ollama.running, Role.USER, OLLAMA),
    Route("POST", "/api/show", ollama.show, Role.USER, OLLAMA),
    Route("POST", "/api/pull", ollama.pull, Role.USER, OLLAMA),
    Route(_ANY, "/api/*", ollama.not_served, Role.USER, OLLAMA),
    Route("OPTIONS", "/api/*", own.preflight, Role.ANONYMOUS, OLLAMA),
    # onebit's own
    Route("OPTIONS", "*", own.preflight, Role.ANONYMOUS),
    Route(_NOT_POST, "/health /v1/health", own.health, Role.ANONYMOUS),
    Route(_NOT_POST, "/", own.front_page, Role.ANONYMOUS),
    Route(_NOT_POST, "/onebit", own.to_dashboard, Role.ANONYMOUS),
    Route(_NOT_POST, "/onebit/ /onebit/static/*", own.dashboard_file, Role.ANONYMOUS),
    Route("GET", "/v1/models /models", own.model_list, Role.USER),
    Route("GET", "/v1/models/*", own.model_card, Role.USER),
    Route(_NOT_POST, "/metrics", own.metrics, Role.ADMIN),
    Route(_NOT_POST, "/onebit/status", own.instance_status, Role.ADMIN),
    Route(_NOT_POST, "/onebit/requests", own.requests, Role.USER),
    Route(_NOT_POST, "/onebit/usage", own.usage, Role.USER),
    Route(_NOT_POST, "/onebit/log", own.log_lines, Role.ADMIN),
    Route("POST", "/onebit/key", own.key_for_agent, Role.OWNER),
    Route("POST", "/onebit/load", own.load, Role.ADMIN, loads_model=True),
    Route("POST", "/onebit/unload", own.unload, Role.ADMIN),
    Route("POST", "/onebit/restart", own.restart, Role.ADMIN, loads_model=True),
    Route("POST", "/onebit/reload", own.reload, Role.ADMIN, loads_model=True),
    Route("POST", "/onebit/pause", own.pause, Role.ADMIN),
    Route("POST", "/onebit/resume", own.resume, Role.ADMIN, loads_model=True),
    Route("POST", "/onebit/*", own.no_such_control, Role.ADMIN),
    Route(_NOT_POST, "/onebit/* /favicon.ico", own.no_such_route, Role.ADMIN),
    # Those of llama-server's router
    Route("POST", "/models/load", partial(own.as_router, own.load), Role.ADMIN, loads_model=True),
    Route("POST", "/models/unload", partial(own.as_router, own.unload), Role.ADMIN),
    Route(_ANY, "/models/*", own.no_such_route, Role.ADMIN),
    Route("POST OTHER", "/models /v1/models /v1/models/*", own.no_such_route, Role.ADMIN),
    # The router smg polls these for as long as it gets anything but a 404, and each refusal would be a record.
    Route("GET", "/loads /v1/loads", own.no_such_route, Role.USER),
    # Whatever else the engine may have.
    Route(_ANY, "*", relay, Role.ADMIN, loads_model=True),
)
_BY_PATH = {
    (method, path): row for row in ROUTES for method in row.methods.split() for path in row.paths.split()
}
_BY_PREFIX = [(method, path[:-1], row) for (method, path), row in _BY_PATH.items() if path.endswith("*")]


def route_of(method: str, path: str) -> Route:
    method = _METHODS.get(method, "OTHER")
    return _BY_PATH.get((method, path)) or next(
        row for of_row, prefix, row in _BY_PREFIX if of_row == method and path.startswith(prefix)
    )
