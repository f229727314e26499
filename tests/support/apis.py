"""An API and the relay in process, with a scripted engine and a client that keeps what it is sent."""

import asyncio
from types import SimpleNamespace

import orjson
from yarl import URL

from onebit.config.schema import Settings
from onebit.engines.capabilities import Capabilities, Template
from onebit.engines.faults import Failure
from onebit.engines.llama.kind import Llama
from onebit.gateway.call import Call
from onebit.gateway.errors import ApiError
from onebit.gateway.records import Record
from onebit.gateway.relay import Relay
from onebit.gateway.reply import Reply
from onebit.gateway.routes import route_of
from onebit.plan.values import Limits
from onebit.runtime.engine import ActiveRequest, Engine


class ScriptedLink:
    """Gives an answer in the pieces that it was made with, through the fast path where that takes them."""

    reusable, shortcut = False, None

    def __init__(self, pieces, status):
        self._pieces, self.status, self.fast_pieces = iter(pieces), status, 0
        self.headers = [("Content-Type", "text/event-stream" if status == 200 else "application/json")]

    def send(self, head, body): ...
    def close(self): ...
    async def head(self): ...

    async def read(self):
        for piece in self._pieces:
            if not (self.shortcut and self.shortcut(piece)):
                return piece
            self.fast_pieces += 1
        return b""


class ScriptedEngine:
    template = Engine.template

    def __init__(self, template=None, slots=1, media=None, **settings):
        limits = Limits(slots, 1000, 1000 // slots, 1000, kv_unified=True)
        self.plan = SimpleNamespace(
            name="m",
            aliases=("m", "other"),
            profile=None,
            modelfile=None,
            chat_template="",
            model=SimpleNamespace(metadata={}),
            settings=Settings(**settings),
            limits=limits,
        )
        self.kind, self.suspect, self.link, self.times_asked = Llama(), asyncio.Event(), None, 0
        self.capabilities = Capabilities(is_llama_server=True, renders_template=True, media=media)
        self.counting, self.decodable_media = asyncio.Lock(), {}
        self.kind.learn_template, self._given = self._learn, template or Template()
        self._template, self._learning_template = None, asyncio.Lock()

    async def _learn(self, _):
        self.times_asked += 1
        await asyncio.sleep(0)
        return self._given

    async def connect(self, *_):
        return self.link

    async def why_broken(self):
        return Failure("broken", "The engine broke off its answer")


class KeptReply(Reply):
    def __init__(self, request, api):
        super().__init__(request, api)
        self.sent = b""

    async def begin(self, *_):
        self.stream = self

    async def send(self, data):
        self.send_now(data)

    def can_send_now(self):
        return True

    def send_now(self, data):
        self.sent += data


def call_to(path, document):
    request = SimpleNamespace(
        method="POST", path=path, rel_url=URL(path), query={}, raw_headers=[], headers={}, content_type=""
    )
    route = route_of("POST", path)
    api, body = route.api, orjson.dumps(document)
    return Call(
        request, KeptReply(request, api), Record(), api, route.task, route.purpose, True, body, document
    )


async def request_for(call, engine):
    call.translate(engine.plan)
    return await call.adapted_for(engine)


def adapted(path, document, template=None, **settings):
    """Gives what the engine would get, and the names of the adaptations. The client's document must not change."""
    call = call_to(path, document)
    request = asyncio.run(request_for(call, ScriptedEngine(template, **settings)))
    assert orjson.dumps(document) == call.body
    return orjson.loads(request.body), list(call.record.adaptations)


def relayed(call, pieces, status=200, engine=None):
    """Gives the bytes that the client got, and the error that ended the answer, if one did."""

    async def run():
        reply = call.reply
        request = await request_for(call, engine)
        try:
            await Relay(call, engine, ActiveRequest(slots=1), "LOG").run(request)
        except ApiError as error:
            return reply.sent, error
        return reply.sent, None

    engine = engine or ScriptedEngine()
    engine.link = ScriptedLink(pieces, status)
    return asyncio.run(run())
