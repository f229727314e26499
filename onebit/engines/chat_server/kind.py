"""Reaching a chat server, and knowing when it is ready."""

import asyncio
import os
import re
import signal
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from onebit.engines import audio
from onebit.engines.chat_server.translation import CHAT, Habits, Translation
from onebit.engines.faults import KILLED, Failure, Sign, first_match, how_it_ended
from onebit.engines.kind import Kind
from onebit.engines.running import Address, EngineRequest, RunningEngine, UnservableError, free_port
from onebit.plan.values import Plan
from onebit.wire import find_form_field

_COMMON_SIGNS: tuple[Sign, ...] = (
    Sign(
        "gpu-fault",
        (r"Memory access fault by GPU|GPU Hang|HSA_STATUS_ERROR_(MEMORY_FAULT|EXCEPTION)",),
        "The GPU faulted",
        "See `dmesg`.",
        retryable=True,
    ),
    Sign(
        "out-of-memory",
        (r"(?i)out of memory|OutOfMemory|std::bad_alloc",),
        "The engine ran out of memory",
        "Close other users of the GPU, or lower the context or --parallel.",
        retryable=True,
    ),
    Sign(
        "port-taken",
        (r"(?i)address already in use|port is already allocated",),
        "Another program took the engine's port",
        "Start it again.",
        retryable=True,
    ),
    Sign(
        "missing-library",
        (r"error while loading shared libraries|ModuleNotFoundError",),
        "The engine lacks a library",
        "Give it the variables that it has in your shell, with --env.",
    ),
)
_ERROR_LINE = re.compile(r"(?i)error|failed|exception")
_WARM_UP: dict[str, tuple[str, dict[str, Any]]] = {
    "chat": (CHAT, {"messages": [{"role": "user", "content": "Count: one, two, three."}], "max_tokens": 2}),
    "embedding": ("/v1/embeddings", {"input": "Hello"}),
    "reranking": ("/v1/rerank", {"query": "Hello", "documents": ["Hello"]}),
}


class ChatServer(Kind):
    routes: tuple[str, ...]
    """The only ones that are relayed. A server's other routes may show prompts, or change its models."""
    habits = Habits()
    signs: tuple[Sign, ...] = ()

    def address(self, socket: Path) -> Address:
        return free_port()

    def model_field(self, plan: Plan) -> str:
        """What the server knows the model as."""
        return plan.name

    def fit_request(self, plan: Plan, request: EngineRequest) -> None:
        if "/v1" + request.route in self.routes:
            request.path = "/v1" + request.path
        if request.route not in self.routes:
            message = f"{plan.name} runs on engine {plan.engine.name}, which cannot serve this route."
            raise UnservableError(404, f"{message} Use {CHAT}.", type="not_supported_error")
        if request.document:
            request.update({"model": self.model_field(plan)})
            request.translator = Translation(plan, request, self.habits)
        elif "/audio/" not in request.route:  # Audio comes as a form.
            raise UnservableError(400, f"{request.route} takes a POST with a JSON object.")
        elif place := find_form_field(request.content_type, body := request.body, "model"):
            request.encoded = body[: place.start] + os.fsencode(self.model_field(plan)) + body[place.stop :]

    async def is_loaded(self, engine: RunningEngine) -> bool:
        """Any answer will do, since a server need not have this route. The warm-up shows whether it is ready."""
        status, _ = await engine.call("/v1/models", timeout=5)
        return status > 0 and status != 503

    async def try_request(self, engine: RunningEngine, timeout: float) -> tuple[int, Any]:
        """Asks again for as long as the server says that it is still loading."""
        plan, deadline = engine.plan, time.monotonic() + timeout
        while True:
            if plan.mode in audio.ROUTES:
                status, answer = await audio.try_request(engine, {"model": self.model_field(plan)}, timeout)
            else:
                status, answer = await engine.ask(*_WARM_UP[plan.mode], timeout=timeout)
            if status != 503 or time.monotonic() > deadline:
                return status, answer
            await asyncio.sleep(0.25)

    def failure_in_log(self, lines: Iterable[str], on_gpu: bool = True) -> Failure | None:
        lines = list(lines)
        for sign in (*_COMMON_SIGNS, *self.signs):
            if line := first_match("|".join(sign.patterns), lines):
                return Failure(sign.cause, sign.message, sign.hint, line, sign.retryable)
        return None

    def explain_exit(self, status: int, lines: Iterable[str], served: bool, on_gpu: bool) -> Failure:
        if status == -signal.SIGKILL:
            return KILLED
        lines = list(lines)
        # Of an engine that has served, only the last words are about its end.
        if known := self.failure_in_log(lines[-10:] if served else lines):
            return known
        how = how_it_ended(status)
        if served:
            return Failure("crash", f"The engine {how}", "See its last lines with `onebit logs`.")
        telling = [each for each in lines if _ERROR_LINE.search(each)] or lines
        hint = "Run the command that `onebit plan` shows. It must stay in the foreground."
        line = telling[-1].strip()[:400] if telling else None
        return Failure("load-failed", f"The engine {how} while loading", hint, line, retryable=False)
