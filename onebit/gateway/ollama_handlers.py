"""The handlers of Ollama's routes. `apis/ollama/` rewrites its requests and answers."""

from typing import NoReturn

from aiohttp import web

from onebit.config.keys import Role
from onebit.gateway import ollama_models
from onebit.gateway.apis.ollama import requests
from onebit.gateway.apis.ollama.api import OLLAMA, Embed, Generate
from onebit.gateway.apis.request_editor import typed
from onebit.gateway.call import Call
from onebit.gateway.errors import ApiError, not_allowed
from onebit.gateway.model_names import find_model, may_ask, model_named
from onebit.gateway.own_handlers import Context
from onebit.runtime.served_model import ServedModel
from onebit.wire import Json, dumps

VERSION = "0.17.6-onebit"
"""Clients choose features by this number, and read it only up to the hyphen."""
_ADD_A_NAME = "Give a profile another `alias` or a preset, and run `onebit reload`."
_MANAGING = {
    "create": "onebit does not create models. `onebit profile save NAME MODEL` names a model with its settings.",
    "copy": f"onebit does not copy models. {_ADD_A_NAME}",
    "delete": "Models are not deleted over the network. Run `onebit models remove NAME` on the server.",
    "push": "onebit does not publish models. `onebit models` shows where each file lies.",
    "blobs": "onebit takes no uploads. Put the GGUF file on the server, and run `onebit serve FILE`.",
}
_NEEDED_FOR = {"completion": "chat", "embedding": "embeddings"}


def _require(model: ServedModel, name: str, *needed: str) -> None:
    """Clients look for these words, and then ask again without the feature."""
    able = ollama_models.capabilities(model.plan)
    if lacking := next((each for each in needed if each not in able), None):
        raise ApiError(400, f'"{name[:200]}" does not support {_NEEDED_FOR.get(lacking, lacking)}')


def _model(context: Context, call: Call, fall_back: bool = True) -> tuple[str, ServedModel]:
    name = requests.asked_name(call.document)
    try:
        model = find_model(context.fleet, call.caller, name, call.purpose, fall_back)
    except ApiError as error:
        if error.status != 404:
            raise
        raise ApiError(404, f"model {name[:200]!r} not found. {error.message}") from None
    return name, model


async def pull(context: Context, call: Call) -> web.Response:
    name = requests.asked_name(call.document)
    if not ((model := model_named(context.fleet, name)) and may_ask(context.fleet, call.caller, model, name)):
        raise ApiError(
            404,
            f"model {name[:200]!r} not found. Models are not downloaded over the network: "
            "run `onebit pull OWNER/REPO` on the server, and serve it.",
        )
    content_type = OLLAMA.stream_type if typed(call.document, "stream", True) else "application/json"
    return await call.reply.send_body(
        200, [("Content-Type", content_type)], dumps({"status": "success"}) + b"\n"
    )


async def generate(context: Context, call: Call) -> web.StreamResponse:
    assert isinstance(call.api, Generate)
    document, (name, model) = call.document, _model(context, call)
    lines = call.api.lines(document)
    if not any(
        document.get(key) for key in (("messages",) if lines.is_chat else ("prompt", "suffix", "images"))
    ):
        ending = {"done": True, "done_reason": await _load_or_unload(context, call, model)}
        return await call.reply.send_body(
            200, [("Content-Type", "application/json")], dumps(lines.make() | ending) + b"\n"
        )
    needed = {
        "completion": True,
        "tools": lines.is_chat and document.get("tools"),
        "thinking": document.get("think"),
    }
    _require(model, name, *(each for each, asked in needed.items() if asked))
    return await _serve(context, call, model)


async def embed(context: Context, call: Call) -> web.StreamResponse | Json:
    assert isinstance(call.api, Embed)
    name, model = _model(context, call)
    _require(model, name, "embedding")
    if call.api.texts(call.document):
        return await _serve(context, call, model)
    await _load_or_unload(context, call, model)
    return {"embedding": []} if call.api.is_old_form else {"model": name, "embeddings": []}


async def _load_or_unload(context: Context, call: Call, model: ServedModel) -> str:
    """Serves a request with nothing to compute. Gives which of the two it did."""
    keep_alive, call.record.model = requests.keep_alive(call.document), model.name
    if keep_alive == 0:
        if call.caller.role < Role.ADMIN:
            raise not_allowed("Unloading a model")
        _model(context, call, fall_back=False)  # A mistyped name must not unload the fallback model.
        await context.fleet.unload(model)
        return "unload"
    await call.wait_for_load(context.fleet.load, model)
    _keep_alive(call, model, keep_alive)
    return "load"


def _keep_alive(call: Call, model: ServedModel, seconds: float | None) -> None:
    """How long a model stays concerns everyone, so an ordinary key has no say."""
    if seconds is not None and model.resident and call.caller.role >= Role.ADMIN:
        model.keep_alive = seconds


async def _serve(context: Context, call: Call, model: ServedModel) -> web.StreamResponse:
    keep_alive = requests.keep_alive(call.document)
    try:
        return await context.proxy.serve(call, model)
    finally:
        _keep_alive(call, model, keep_alive)


async def version(*_: object) -> Json:
    return {"version": VERSION}


async def tags(context: Context, call: Call) -> Json:
    return ollama_models.tags(context.fleet, call.caller)


async def running(context: Context, call: Call) -> Json:
    return ollama_models.running(context.fleet, call.caller)


async def show(context: Context, call: Call) -> Json:
    name, model = _model(context, call)
    return ollama_models.show(model.plan, name, typed(call.document, "verbose", False))


async def not_served(_: Context, call: Call) -> NoReturn:
    advice = _MANAGING.get(call.request.path.split("/")[2])
    raise ApiError(501, advice) if advice else ApiError(404, "onebit has no such route of Ollama's.")
