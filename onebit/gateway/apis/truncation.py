"""Cutting a prompt that is too long, for a client that has asked for that. An engine that cannot count cuts nothing."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from onebit.engines.running import EngineRequest
from onebit.gateway.apis.messages import INSTRUCTION, RESULT, role_of
from onebit.gateway.apis.presets import read_field
from onebit.gateway.apis.request_editor import Json, RequestEditor
from onebit.runtime.engine import Engine

_SPECIAL_TOKENS = 4


async def _count(engine: Engine, path: str, document: Json) -> int:
    return await engine.count_tokens(EngineRequest(path, document, None)) or 0


def room_for_prompt(editor: RequestEditor, engine: Engine) -> int:
    """Leaves the answer its limit, or an eighth of the context if that is less."""
    context, limit = engine.plan.limits.longest_context, read_field(editor.document, ("max_tokens",))
    return context - min(limit + 1 if isinstance(limit, int) and limit >= 0 else context, context // 8)


async def _least_to_drop(most: int, count: Callable[[int], Awaitable[int]], room: int) -> int:
    """`count` gives the tokens that are left when so much is dropped. Gives `most` if no less will do."""
    if await count(0) <= room:
        return 0
    low, high = min(1, most), most
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if await count(middle) <= room else (middle + 1, high)
    return low


async def _shortened(text: str, count: Callable[[str], Awaitable[int]], room: int, keep_end: bool) -> str:
    def without(characters: int) -> str:
        return text[characters:] if keep_end else text[: len(text) - characters]

    return without(await _least_to_drop(len(text), lambda each: count(without(each)), room))


async def cut_text(editor: RequestEditor, engine: Engine, text: str, room: int, keep_end: bool) -> str:
    """For a raw prompt, or a text to embed."""
    if len(text.encode()) + _SPECIAL_TOKENS <= room:
        return text
    cut = await _shortened(text, lambda each: _count(engine, "", {"prompt": each}), room, keep_end)
    if cut != text:
        editor.note("text-truncated")
    return cut


async def cut_conversation(
    editor: RequestEditor, engine: Engine, path: str, fit: Callable[[RequestEditor], None]
) -> None:
    """Drops as few of the oldest turns as will do, and never an instruction. Then it cuts the last turn's start."""
    messages, room = editor.list_at("messages"), room_for_prompt(editor, engine)
    roles = list(map(role_of, messages))
    starts = [at for at, role in enumerate(roles) if role not in (INSTRUCTION, RESULT)]

    def kept_from(start: int) -> list[Json]:
        return [each for at, each in enumerate(messages) if at >= start or roles[at] is INSTRUCTION]

    async def count(kept: list[Json]) -> int:
        fit(trial := replace(editor, document=editor.document | {"messages": kept}))
        return await _count(engine, path, trial.document)

    if not starts or await count(messages) <= room:
        return
    turns = await _least_to_drop(len(starts) - 1, lambda each: count(kept_from(starts[each])), room)
    *before, last = kept_from(starts[turns])
    if dropped := len(messages) - len(before) - 1:
        editor.note("messages-truncated", dropped)
    if isinstance(last, dict) and isinstance(text := last.get("content"), str):
        cut = await _shortened(
            text, lambda each: count([*before, last | {"content": each}]), room, keep_end=True
        )
        if cut and cut != text:  # If none of it fits, the client is told that the prompt is too long.
            editor.note("text-truncated")
            last = last | {"content": cut}
    editor.set("messages", [*before, last])
