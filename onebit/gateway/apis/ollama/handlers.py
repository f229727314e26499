"""Answering the routes under /api/."""

import time
from dataclasses import dataclass, replace
from functools import partial

from aiohttp import web

from onebit.gateway.apis.editor import Json
from onebit.gateway.apis.ollama import models, requests
from onebit.gateway.apis.ollama.answers import Embeddings, GenerationRewriter, Lines
from onebit.gateway.apis.ollama.api import OLLAMA, Rewritten
from onebit.gateway.apis.ollama.requests import typed
from onebit.gateway.apis.openai import OPENAI
from onebit.gateway.call import Call, check_engine_headers
from onebit.gateway.errors import ApiError
from onebit.gateway.model_names import find_member, member_named
from onebit.gateway.reply import Reply, json_response
from onebit.gateway.routes import route_of
from onebit.gateway.traffic import Traffic
from onebit.runtime.fleet import Fleet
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


def greeting(request: web.BaseRequest) -> web.Response | None:
    """Ollama's clients ask `/` whether a server is there. None for a browser, and for any other path."""
    if request.path != "/" or "text/html" in request.headers.get("Accept", ""):
        return None
    return web.Response(text="Ollama is running", headers={"Vary": "Accept"})


def _asked_name(call: Call) -> str:
    if name := typed(call.document, "model", "") or typed(call.document, "name", ""):
        return name
    raise ApiError(400, "The body must be a JSON object that names a `model`.")


def _require(member: ServedModel, name: str, *needed: str) -> None:
    """Clients look for these words, and then ask again without the feature."""
    able = models.capabilities(member.plan)
    if lacking := next((each for each in needed if each not in able), None):
        raise ApiError(400, f'"{name[:200]}" does not support {_NEEDED_FOR.get(lacking, lacking)}')


@dataclass(frozen=True)
class OllamaApi:
    fleet: Fleet
    traffic: Traffic

    async def answer(self, call: Call, reply: Reply) -> web.StreamResponse:
        method, action = call.request.method, call.request.path.removeprefix("/api/")
        if advice := _MANAGING.get(action.partition("/")[0]):
            raise ApiError(501, advice)
        if method == "POST" and action in ("chat", "generate"):
            return await self._generate(call, reply, is_chat=action == "chat")
        if method == "POST" and action in ("embed", "embeddings"):
            return await self._embed(call, reply, is_old_form=action == "embeddings")
        if (method, action) == ("POST", "pull"):
            return await self._pull(call, reply)
        return json_response(self._describe(call, method, action), headers=reply.headers.items())

    def _describe(self, call: Call, method: str, action: str) -> Json:
        match method, action:
            case "GET" | "HEAD", "version":
                return {"version": VERSION}
            case "GET" | "HEAD", "tags":
                return models.tags(self.fleet)
            case "GET" | "HEAD", "ps":
                return models.running(self.fleet)
            case "POST", "show":
                name, member = self._model(call)
                return models.show(member.plan, name, typed(call.document, "verbose", False))
        raise ApiError(404, "onebit has no such route of Ollama's.")

    def _model(self, call: Call, fall_back: bool = True) -> tuple[str, ServedModel]:
        name = _asked_name(call)
        try:
            member = find_member(self.fleet, name, fall_back)
        except ApiError as error:
            raise ApiError(404, f"model {name[:200]!r} not found. {error.message}") from None
        return name, member

    async def _pull(self, call: Call, reply: Reply) -> web.Response:
        name = _asked_name(call)
        if member_named(self.fleet, name) is None:
            raise ApiError(
                404,
                f"model {name[:200]!r} not found. Models are not downloaded over the network: "
                "run `onebit pull OWNER/REPO` on the server, and serve it.",
            )
        content_type = OLLAMA.stream_type if typed(call.document, "stream", True) else "application/json"
        return await reply.whole(200, [("Content-Type", content_type)], dumps({"status": "success"}) + b"\n")

    async def _generate(self, call: Call, reply: Reply, is_chat: bool) -> web.StreamResponse:
        document, (name, member) = call.document, self._model(call)
        lines = Lines(name, is_chat)
        if not any(
            document.get(key) for key in (("messages",) if is_chat else ("prompt", "suffix", "images"))
        ):
            ending = {"done": True, "done_reason": await self._load_or_unload(call, member)}
            return await reply.whole(
                200, [("Content-Type", "application/json")], dumps(lines.make() | ending) + b"\n"
            )
        path, fields = (
            ("/v1/chat/completions", requests.chat(document)) if is_chat else requests.generate(document)
        )
        needed = {"completion": True, "tools": fields.get("tools"), "thinking": document.get("think")}
        _require(member, name, *(each for each, asked in needed.items() if asked))
        if fields.get("repeat_last_n") == -1:  # Ollama's word for the whole context. The engine refuses it.
            fields["repeat_last_n"] = member.plan.limits.longest_context
        new_answer = partial(GenerationRewriter, lines, call.record, requests.top_logprobs(document))
        like, ignored = route_of("POST", path).dialect, tuple(requests.ignored_options(document))
        dialect = Rewritten(path, like, new_answer, lines.make, ignored)
        return await self._serve(call, reply, member, dialect, fields | {"model": name})

    async def _embed(self, call: Call, reply: Reply, is_old_form: bool) -> web.StreamResponse:
        document, (name, member) = call.document, self._model(call)
        texts = requests.texts_to_embed({"input": typed(document, "prompt", "")} if is_old_form else document)
        if (dimensions := typed(document, "dimensions", 0)) < 0:
            raise ApiError(400, "`dimensions` must not be negative.")
        _require(member, name, "embedding")
        if not texts:
            await self._load_or_unload(call, member)
            empty = {"embedding": []} if is_old_form else {"model": name, "embeddings": []}
            return json_response(empty, headers=reply.headers.items())
        new_answer = partial(Embeddings, None if is_old_form else name, dimensions, call.record)
        dialect = Rewritten("/v1/embeddings", OPENAI, new_answer)
        return await self._serve(call, reply, member, dialect, {"model": name, "input": texts})

    async def _load_or_unload(self, call: Call, member: ServedModel) -> str:
        """Serves a request with nothing to compute. Gives which of the two it did."""
        keep_alive, call.record.model = requests.keep_alive(call.document), member.name
        if keep_alive == 0:
            self._model(call, fall_back=False)  # A mistyped name must not unload the fallback model.
            await self.fleet.unload(member)
            return "unload"
        began = time.monotonic()
        try:
            await self.fleet.load(member)
        finally:
            call.record.load_seconds = time.monotonic() - began
        if keep_alive is not None:
            member.keep_alive = keep_alive
        return "load"

    async def _serve(
        self, call: Call, reply: Reply, member: ServedModel, dialect: Rewritten, document: Json
    ) -> web.StreamResponse:
        keep_alive = requests.keep_alive(call.document)
        check_engine_headers(call.request)
        route = replace(route_of("POST", dialect.engine_path(call)), dialect=dialect)
        rewritten = Call(call.request, route, dumps(document), document, call.record, 2 * call.held_bytes)
        reply.dialect, call.record.streams = dialect, rewritten.streams
        try:
            return await self.traffic.serve(rewritten, reply)
        finally:
            if keep_alive is not None and member.resident:
                member.keep_alive = keep_alive
