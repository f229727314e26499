"""Cutting a prompt that is too long, for a client that has asked for that. An engine that cannot count cuts nothing."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from onebit.engines.running import EngineRequest
from onebit.gateway.apis.messages import INSTRUCTION, RESULT, role_of
from onebit.gateway.apis.presets import read_field
from onebit.gateway.apis.request_editor import RequestEditor
from onebit.runtime.engine import Engine
from onebit.wire import Json, dig

_SPECIAL_TOKENS = 4


async def _count(engine: Engine, path: str, document: Json) -> int:
    return await engine.count_tokens(EngineRequest(path, document, None)) or 0


def room_for_prompt(editor: RequestEditor, engine: Engine) -> int:
    """Leaves the answer its limit, or an eighth of the context if that is less."""
    context, limit = engine.plan.limits.longest_context, read_field(editor.document, ("max_tokens",))
    return context - min(limit + 1 if isinstance(limit, int) and limit >= 0 else context, context // 8)


async def _least_to_drop(most: int, count: Callable[[int], Awaitable[int]], room: int) -> int:
    """`count` gives the tokens that are left when so much is dropped. Gives `most` if no less will do."""
    low, high = 0, most
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if await count(middle) <= room else (middle + 1, high)
    return low


async def _shortened(text: str, count: Callable[[str], Awaitable[int]], room: int, keep_end: bool) -> str:
    def without(characters: int) -> str:
        return text[characters:] if keep_end else text[: len(text) - characters]

    return without(await _least_to_drop(len(text), lambda each: count(without(each)), room))


async def cut_text(
    editor: RequestEditor, engine: Engine, text: str, most: int, room: int, keep_end: bool
) -> str:
    """Cuts a raw prompt, or a text to embed, to `room` tokens if it has over `most`."""

    async def count(each: str) -> int:
        return await _count(engine, "", {"prompt": each})

    if len(text.encode()) + _SPECIAL_TOKENS <= most or await count(text) <= most:
        return text
    editor.note("text-truncated")
    return await _shortened(text, count, room, keep_end)


async def cut_conversation(
    editor: RequestEditor, engine: Engine, path: str, fit: Callable[[RequestEditor], None]
) -> None:
    """Drops as few of the oldest turns as will do, and then the start of the last. It never cuts an instruction."""
    messages, context = editor.list_at("messages"), engine.plan.limits.longest_context
    roles = list(map(role_of, messages))
    turns = [at for at, role in enumerate(roles) if role is not INSTRUCTION]
    starts = [at for at in turns if roles[at] is not RESULT]

    def kept(start: int, last: Json) -> list[Json]:
        changed = [*messages[: turns[-1]], last, *messages[turns[-1] + 1 :]]
        return [each for at, each in enumerate(changed) if at >= start or roles[at] is INSTRUCTION]

    async def count(shortened: list[Json]) -> int:
        fit(trial := replace(editor, document=editor.document | {"messages": shortened}))
        return await _count(engine, path, trial.document)

    if not starts or await count(messages) < context:
        return
    last, room = messages[turns[-1]], room_for_prompt(editor, engine)
    start = starts[await _least_to_drop(len(starts) - 1, lambda each: count(kept(starts[each], last)), room)]
    if dropped := turns.index(start):
        editor.note("messages-truncated", dropped)
    if isinstance(text := dig(last, "content"), str) and await count(kept(start, last)) >= context:
        cut = await _shortened(
            text, lambda each: count(kept(start, last | {"content": each})), room, keep_end=True
        )
        if cut:  # If none of it fits, the client is told that the prompt is too long.
            editor.note("text-truncated")
            last = last | {"content": cut}
    editor.set("messages", kept(start, last))
