"""The quick checks for leaks between slots, and for corrupt prompts, that `serve` runs before it reports ready."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from onebit.engines.generation import CHAT, NATIVE, Generation, is_completion, is_unparsed, text_of
from onebit.errors import OnebitError, RefusedError
from onebit.runtime.engine import Engine
from onebit.runtime.progress import prefill_allowance
from onebit.server import markers
from onebit.wire import Json, dig, error_message

Post = Callable[[str, Json], Awaitable[tuple[int, Any]]]
"""Sends a body to one of the engine's routes, and gives the status and the answer. A status under 1 is no answer."""
CopySlot = Callable[[int, int], Awaitable[bool]]
"""Saves one slot and restores it into another. False if the engine cannot."""

_SHARED_START = "Some notes follow.\n"
_MOST_PROMPTS = 4
_TRIES = 3
_TOKENS_NEEDED = {NATIVE: 96, CHAT: 128}
_STALLS_TO_WAIT = 5
_LEAST_SECONDS = 300.0


def _body(path: str, marker: str, filler: str = "") -> Json:
    prompt = markers.recall_prompt(marker, before=_SHARED_START, after=filler)
    tokens = markers.answer_tokens(native=path == NATIVE)
    if path == NATIVE:
        text = prompt.body + prompt.cue
        return {"prompt": text, "n_predict": tokens, "temperature": 0, "cache_prompt": False}
    # No optional field, since a strict server refuses what it does not know.
    messages = [{"role": "user", "content": prompt.body + prompt.question}]
    return {"messages": messages, "max_tokens": tokens, "temperature": 0}


def _answer(status: int, document: Any) -> Generation | None:
    """Gives None for anything but generated text, so that a missing route can never count as a pass."""
    if status == 200 and is_completion(document):
        return Generation(text_of(document))
    return Generation() if is_unparsed(str(document)) else None


def _failure(status: int, document: Any) -> OnebitError:
    outcome = f"it answered {status}: {error_message(document)}" if status > 0 else "it gave no answer."
    return OnebitError(
        f"The engine failed the self-check: {outcome}",
        "Try --parallel 1 or another --device. --no-self-check skips this check.",
    )


def _refusal(finding: str) -> RefusedError:
    return RefusedError(
        f"The self-check found {finding}.",
        "Use --parallel 1 or another --device, and see `onebit verify`. "
        "--no-self-check serves anyway, with one client's text in another's answers.",
    )


async def _ask_at_once(post: Post, path: str, bodies: Sequence[Json]) -> list[Generation] | None:
    """Gives None if the engine lacks llama-server's own route, and raises on any other failure."""
    results = await asyncio.gather(*(post(path, body) for body in bodies))
    answers = [_answer(*result) for result in results]
    if path == NATIVE and not any(answers) and all(status > 0 and status != 500 for status, _ in results):
        return None
    if None in answers:
        raise _failure(*results[answers.index(None)])
    return list(filter(None, answers))


async def _check_gaps_and_copy(
    post: Post, earlier: Sequence[str], first: Generation, copy: CopySlot | None
) -> None:
    """Newcomers take slots beside an idle one. The last slot goes on with a copy of the first conversation."""
    slots = markers.slots_with_gaps(len(earlier))
    is_copied = copy is not None and await copy(0, slots[-1])
    if not is_copied and len(slots) == len(earlier):
        return
    own = markers.new_markers(len(slots))
    if is_copied:
        own[-1] = earlier[0]
    bodies = [
        _body(NATIVE, marker) | {"id_slot": slot, "cache_prompt": True}
        for slot, marker in zip(slots, own, strict=True)
    ]
    if (answers := await _ask_at_once(post, NATIVE, bodies)) is None:
        raise _failure(400, "it refused a request for a given slot.")
    if found := markers.leaks(own, answers, [*earlier, *own]):
        when = "after a slot was copied" if is_copied else "beside an idle slot"
        raise _refusal(f"a leak {when}: {found[0]}")
    garbled = [answer.text for answer in answers if markers.repeated_character(answer.text)]
    if markers.has_marker(first, earlier[0]) and garbled:
        which = "a copied slot" if is_copied else "a slot beside an idle one"
        raise _refusal(f"that {which} is corrupt: it answered {markers.quoted(garbled[0])}")


async def self_check(post: Post, slots: int, ctx_per_slot: int, copy: CopySlot | None = None) -> None:
    """Raises RefusedError on a leak. A model that repeats no marker proves nothing, and is let through.

    llama-server's own route comes first, because its answers can be far shorter.
    """
    if slots < 2 or ctx_per_slot < _TOKENS_NEEDED[NATIVE]:
        return
    own = markers.new_markers(min(slots, _MOST_PROMPTS))
    pinned = [_body(NATIVE, marker) | {"id_slot": slot} for slot, marker in enumerate(own)]
    answers = await _ask_at_once(post, NATIVE, pinned)
    native = answers is not None
    if not native and ctx_per_slot >= _TOKENS_NEEDED[CHAT]:
        answers = await _ask_at_once(post, CHAT, [_body(CHAT, marker) for marker in own])
    if answers is None:
        return
    if found := markers.leaks(own, answers, own):
        raise _refusal(f"a leak between slots in {len(found)} of {len(own)} answers: {found[0]}")
    if native:
        await _check_gaps_and_copy(post, own, answers[0], copy)


async def _filler(post: Post, tokens: int) -> str:
    """Sentences that come to just over that many tokens. A word is at least one."""
    rng, words = random.Random(0), list[str]()
    while len(words) < tokens:
        words += markers.sentence(rng).split()
    status, answer = await post("/tokenize", {"content": " ".join(words)})
    if not (counted := dig(answer, "tokens")):
        raise _failure(status, answer)
    return "\n" + " ".join(words[: len(words) * tokens // len(counted)])


async def _recalls(post: Post, path: str, filler: str) -> bool:
    for marker in markers.new_markers(_TRIES):
        answers = await _ask_at_once(post, path, [_body(path, marker, filler)])
        if answers and markers.has_marker(answers[0], marker):
            return True
    return False


async def _long_prompt_fault(post: Post, ubatch: int, context: int) -> str | None:
    """Says why no marker came back from the start of a prompt longer than the micro-batch. None if one did."""
    if context <= ubatch:
        return None
    length = min(ubatch * 33 // 32 + 32, context - _TOKENS_NEEDED[CHAT])
    if length < ubatch:
        return f"A context of {context} tokens leaves no room to check a prompt over the micro-batch of {ubatch}."
    for path in (NATIVE, CHAT):  # Some models make sense only inside their chat template.
        if await _recalls(post, path, ""):
            if await _recalls(post, path, await _filler(post, length)):
                return None
            return f"A marker came back from a short prompt, but not from one of about {length} tokens."
    return "The model repeats no marker even from a short prompt, so this engine cannot be checked with it."


async def run_self_check(engine: Engine) -> None:
    """The watchdog runs beside this and ends a frozen engine. The deadline here is for one that only crawls."""
    plan, limits, rule = engine.plan, engine.plan.limits, engine.plan.long_prompt_rule
    if (limits.slots < 2 and not rule) or plan.mode != "chat" or not plan.settings.self_check:
        return
    seconds = max(_LEAST_SECONDS, _STALLS_TO_WAIT * plan.settings.stall_timeout)
    copy = partial(engine.capabilities.slots.copy, engine) if engine.capabilities.slots else None
    await self_check(partial(engine.ask, timeout=seconds), limits.slots, limits.ctx_per_slot, copy)
    if rule:
        post = partial(engine.ask, timeout=seconds + prefill_allowance(limits.ubatch_size, ()))
        if fault := await _long_prompt_fault(post, limits.ubatch_size, limits.longest_context):
            raise RefusedError(
                f"Refused by rule {rule.id}. {rule.why} {fault}",
                f"{rule.hint} If this engine has the fix too, add --ignore-rule {rule.id}.",
            )
