"""The handlers of Ollama's routes. `apis/ollama/` rewrites its requests and answers."""

from dataclasses import replace
from functools import partial
from typing import NoReturn

from aiohttp import web

from onebit.gateway import ollama_models
from onebit.gateway.apis.ollama import requests
from onebit.gateway.apis.ollama.answers import Embeddings, GenerationRewriter, Lines
from onebit.gateway.apis.ollama.api import OLLAMA, Rewritten
from onebit.gateway.apis.ollama.requests import typed
from onebit.gateway.apis.request_editor import Json
from onebit.gateway.call import Call
from onebit.gateway.errors import ApiError
from onebit.gateway.model_names import find_model, model_named
from onebit.gateway.own_handlers import Context
from onebit.runtime.served_model import ServedModel
from onebit.wire import dumps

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


def _asked_name(call: Call) -> str:
    if name := typed(call.document, "model", "") or typed(call.document, "name", ""):
        return name
    raise ApiError(400, "The body must be a JSON object that names a `model`.")


def _require(model: ServedModel, name: str, *needed: str) -> None:
    """Clients look for these words, and then ask again without the feature."""
    able = ollama_models.capabilities(model.plan)
    if lacking := next((each for each in needed if each not in able), None):
        raise ApiError(400, f'"{name[:200]}" does not support {_NEEDED_FOR.get(lacking, lacking)}')


def _model(context: Context, call: Call, fall_back: bool = True) -> tuple[str, ServedModel]:
    name = _asked_name(call)
    try:
        model = find_model(context.fleet, name, fall_back)
    except ApiError as error:
        raise ApiError(404, f"model {name[:200]!r} not found. {error.message}") from None
    return name, model


async def pull(context: Context, call: Call) -> web.Response:
    name = _asked_name(call)
    if model_named(context.fleet, name) is None:
        raise ApiError(
            404,
            f"model {name[:200]!r} not found. Models are not downloaded over the network: "
            "run `onebit pull OWNER/REPO` on the server, and serve it.",
        )
    content_type = OLLAMA.stream_type if typed(call.document, "stream", True) else "application/json"
    return await call.reply.send_body(
        200, [("Content-Type", content_type)], dumps({"status": "success"}) + b"\n"
    )


async def generate(context: Context, call: Call, is_chat: bool) -> web.StreamResponse:
    document, (name, model) = call.document, _model(context, call)
    lines = Lines(name, is_chat)
    if not any(document.get(key) for key in (("messages",) if is_chat else ("prompt", "suffix", "images"))):
        ending = {"done": True, "done_reason": await _load_or_unload(context, call, model)}
        return await call.reply.send_body(
            200, [("Content-Type", "application/json")], dumps(lines.make() | ending) + b"\n"
        )
    path, fields = (
        ("/v1/chat/completions", requests.chat(document)) if is_chat else requests.generate(document)
    )
    needed = {"completion": True, "tools": fields.get("tools"), "thinking": document.get("think")}
    _require(model, name, *(each for each, asked in needed.items() if asked))
    if fields.get("repeat_last_n") == -1:  # Ollama's word for the whole context. The engine refuses it.
        fields["repeat_last_n"] = model.plan.limits.longest_context
    new_answer = partial(GenerationRewriter, lines, call.record, requests.top_logprobs(document))
    api = Rewritten(path, new_answer, lines.make, tuple(requests.ignored_options(document)))
    return await _serve(context, call, model, api, fields | {"model": name})


async def embed(context: Context, call: Call, is_old_form: bool = False) -> web.StreamResponse | Json:
    document, (name, model) = call.document, _model(context, call)
    texts = requests.texts_to_embed({"input": typed(document, "prompt", "")} if is_old_form else document)
    if (dimensions := typed(document, "dimensions", 0)) < 0:
        raise ApiError(400, "`dimensions` must not be negative.")
    _require(model, name, "embedding")
    if not texts:
        await _load_or_unload(context, call, model)
        return {"embedding": []} if is_old_form else {"model": name, "embeddings": []}
    new_answer = partial(Embeddings, None if is_old_form else name, dimensions, call.record)
    api = Rewritten("/v1/embeddings", new_answer)
    return await _serve(context, call, model, api, {"model": name, "input": texts})


async def _load_or_unload(context: Context, call: Call, model: ServedModel) -> str:
    """Serves a request with nothing to compute. Gives which of the two it did."""
    keep_alive, call.record.model = requests.keep_alive(call.document), model.name
    if keep_alive == 0:
        _model(context, call, fall_back=False)  # A mistyped name must not unload the fallback model.
        await context.fleet.unload(model)
        return "unload"
    await call.wait_for_load(context.fleet.load, model)
    if keep_alive is not None:
        model.keep_alive = keep_alive
    return "load"


async def _serve(
    context: Context, call: Call, model: ServedModel, api: Rewritten, document: Json
) -> web.StreamResponse:
    keep_alive = requests.keep_alive(call.document)
    rewritten = replace(
        call, api=api, body=dumps(document), document=document, held_bytes=2 * call.held_bytes
    )
    call.reply.api, call.record.streams = api, rewritten.streams
    try:
        return await context.proxy.serve(rewritten)
    finally:
        if keep_alive is not None and model.resident:
            model.keep_alive = keep_alive


async def version(*_: object) -> Json:
    return {"version": VERSION}


async def tags(context: Context, _: Call) -> Json:
    return ollama_models.tags(context.fleet)


async def running(context: Context, _: Call) -> Json:
    return ollama_models.running(context.fleet)


async def show(context: Context, call: Call) -> Json:
    name, model = _model(context, call)
    return ollama_models.show(model.plan, name, typed(call.document, "verbose", False))


async def not_served(_: Context, call: Call) -> NoReturn:
    advice = _MANAGING.get(call.request.path.split("/")[2])
    raise ApiError(501, advice) if advice else ApiError(404, "onebit has no such route of Ollama's.")
