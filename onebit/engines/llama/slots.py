"""Choosing, saving and restoring the slots of a llama-server."""

import os
import re
import struct
import time
from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from onebit.config import folders
from onebit.engines.running import LIMIT_KEYS, NOT_ASKED, EngineRequest, RunningEngine
from onebit.engines.slots import Copied, CopyError, CopyNotTriedError, SlotAction, SlotApi, SlotOptions
from onebit.plan.values import Plan
from onebit.wire import dumps, error_message

_COPY_SECONDS = 600
_PREFILL_SECONDS = 6 * 3600
"""The watchdog ends an engine that makes no progress long before this."""
_ACTION = re.compile(r"/slots/\D*(\d{0,9})")
_ABOUT_THE_ANSWER = ("stream", "stream_options", "n", "n_cmpl", "continue_final_message", *LIMIT_KEYS)
_PACKED_MARK = -1


@cache
def _descriptor() -> int:
    return os.open("/", os.O_PATH)


def link_folder() -> Path:
    """Gives a path that never changes, and makes it lead to the sockets' folder as that is now.

    An engine is told the path once, at its start. A logout removes the folder, and a login may bring it back.
    """
    ours = _descriptor()
    current = os.open(folders.socket_dir(), os.O_PATH)
    os.dup2(current, ours, inheritable=False)
    os.close(current)
    return Path(f"/proc/{os.getpid()}/fd/{ours}")


def launch_flags(plan: Plan) -> list[str]:
    """The engine saves slots only within one folder. Unless the plan names one, it is this one."""
    parking = plan.parking
    return ["--slot-save-path", str(link_folder())] if parking.possible and not parking.folder else []


@contextmanager
def _name_within(folder: Path | None, file: Path) -> Iterator[str]:
    """The engine opens files only in its folder. Any other gets a link there, with a name that nobody can guess."""
    if file.parent == folder:
        yield file.name
        return
    try:
        link = (folder or link_folder()) / f"{os.getpid()}-{os.urandom(8).hex()}.link"
        link.symlink_to(file.absolute())
    except OSError as error:
        raise CopyNotTriedError(
            f"cannot write in {folder or 'the folder of sockets'}: {error.strerror}"
        ) from None
    try:
        yield link.name
    finally:
        with suppress(OSError):
            link.unlink()


def _tokens_in(file: Path) -> list[int]:
    """A slot's file starts with a magic number, a version and its tokens. Newer ones wrap those in a header."""
    with file.open("rb") as stream:
        (count,) = struct.unpack("<8xI", stream.read(12))
        tokens = array("i", stream.read(4 * count))
    if tokens[0] == _PACKED_MARK:
        tokens = tokens[3 : 3 + tokens[2]]
    return list(tokens)


class LlamaSlots(SlotApi):
    def options(self, request: EngineRequest) -> SlotOptions:
        fields = request.document
        slot = fields.get("id_slot")
        return SlotOptions(
            slot=int(slot) if isinstance(slot, int | float) and slot >= 0 else None,
            reuses=fields.get("cache_prompt") is not False,
            copyable=not fields.get("lora"),
            is_stateless="embedding" in request.route or "rerank" in request.route,
        )

    def pin_slot(self, request: EngineRequest, slot: int) -> None:
        sent = request.encoded
        has_room = sent and sent.endswith(b"}") and request.document and "id_slot" not in request.document
        request.update({"id_slot": slot})
        if sent and has_room:  # The rest stays as the client wrote it, and is not encoded again.
            request.encoded = b'%b,"id_slot":%d}' % (sent[:-1], slot)

    def forbid_reuse(self, request: EngineRequest) -> None:
        request.update({"cache_prompt": False})

    async def prefill(
        self, engine: RunningEngine, path: str, document: dict[str, Any], slot: int
    ) -> bytes | None:
        # Without the generation prompt, the engine's checkpoint four tokens before the end lies within what
        # every conversation shares. So a model that cannot rewind loses nothing, whatever its template.
        only_read = {"id_slot": slot, "max_tokens": 1, "add_generation_prompt": False}
        body = {key: value for key, value in document.items() if key not in _ABOUT_THE_ANSWER} | only_read
        status, answer = await engine.call(path, body, timeout=_PREFILL_SECONDS)
        return dumps(answer) if status == 200 else None

    async def _copy(
        self, engine: RunningEngine, slot: int, action: str, file: Path
    ) -> tuple[dict[str, Any], float]:
        began = time.monotonic()
        with _name_within(engine.plan.parking.folder, file) as name:
            path = f"/slots/{slot}?action={action}"
            status, answer = await engine.call(path, {"filename": name}, timeout=_COPY_SECONDS)
        if status == NOT_ASKED:
            raise CopyNotTriedError(answer)
        if status != 200 or not isinstance(answer, dict):
            raise CopyError(error_message(answer) or "the engine did not answer")
        return answer, time.monotonic() - began

    async def save(self, engine: RunningEngine, slot: int, target: Path) -> Copied:
        answer, seconds = await self._copy(engine, slot, "save", target)
        # The engine does not notice when the last of its writes fails.
        if (size := target.stat().st_size) != answer.get("n_written"):
            raise CopyError(f"only {size} of {answer.get('n_written')} bytes were written")
        return Copied(answer.get("n_saved", 0), size, seconds)

    async def restore(self, engine: RunningEngine, slot: int, source: Path) -> Copied:
        if self.adapters(engine.plan):
            # A slot learns its adapters from a request, not from a file, and drops a cache made with others.
            one_token = {"prompt": ".", "n_predict": 0, "id_slot": slot}
            await engine.call("/completion", one_token, timeout=_COPY_SECONDS)
        answer, seconds = await self._copy(engine, slot, "restore", source)
        if "draft-eagle3" in (engine.plan.speculation or ""):
            # EAGLE's state at the last token is in no file, and a prompt that goes on from there would fail every
            # running request. Asking for the same tokens makes the engine compute the last one again.
            same = {"prompt": _tokens_in(source), "n_predict": 0, "id_slot": slot, "cache_prompt": True}
            status, _ = await engine.call("/completion", same, timeout=_COPY_SECONDS)
            if status != 200:
                await self.erase(engine, slot)
                raise CopyError(f"the draft could not be brought up to date (status {status})")
        return Copied(answer.get("n_restored", 0), answer.get("n_read", 0), seconds)

    async def erase(self, engine: RunningEngine, slot: int) -> bool:
        return (await engine.call(f"/slots/{slot}?action=erase", {}, timeout=_COPY_SECONDS))[0] == 200

    def action_in(self, method: str, path: str, query: Mapping[str, str]) -> SlotAction | None:
        found = _ACTION.match(path) if method == "POST" else None
        return SlotAction(int(found[1] or 0), query.get("action", "")) if found else None

    def sets_scales(self, method: str, path: str) -> bool:
        return method == "POST" and path.startswith("/lora-adapters")

    def adapters(self, plan: Plan) -> list[str]:
        return [value for flag, value in pairwise(plan.argv) if flag in ("--lora", "--lora-scaled")]
