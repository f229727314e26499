"""Which slot a request gets, and what is copied first. Pure: it weighs seconds, and changes nothing."""

import sys
from dataclasses import replace
from math import inf
from typing import NamedTuple

from onebit.scheduler.fingerprint import Fingerprint
from onebit.scheduler.state import (
    BYTES_A_TOKEN,
    HALF_LIFE_SECONDS,
    SECOND_TURN_PROBABILITY,
    Cached,
    Eviction,
    Slot,
    SlotRequest,
    State,
)

LEAST_COPIED_TOKENS = 16
FEW_TOKENS = 128
"""Fewer are not worth a wait, a remark, or keeping a slot from a newcomer."""
LEAST_SHARED_TOKENS = 256
_MOST_UNUSED_PREFIXES = 3
_ENGINE_SIMILARITY = 0.1
"""llama-server takes the idle slot that is most like the prompt, if it holds over this share of it."""
_SMALL_LOSS = 0.1
_EXPECTED_RETURNS = 3
"""How many more turns a conversation that has just spoken is expected to take."""
_NEWCOMER_PROBABILITY = 0.1
"""That a short request comes while a long prompt is read, and has to wait for it."""


class Choice(NamedTuple):
    slot: Slot
    source: Cached | None = None
    """What to bring back into the slot."""
    reused: int = 0
    """The tokens that should then be found cached."""
    share_prefix: bool = False
    """Whether to compute the tools and the system prompt on their own first, so that they can be copied."""
    also: tuple[Slot, ...] = ()
    """The further slots of a request for several answers."""
    clear: tuple[Slot, ...] = ()
    """Idle slots to empty, for room in a shared pool or of another key's prompt."""
    park: tuple[Slot, ...] = ()
    """Of all those slots, the ones to save first."""


def _restore_seconds(state: State, cached: Cached) -> float:
    return state.costs.restore(cached.tokens, cached.content.turns)


def _best_parked(state: State, content: Fingerprint, room: float = inf) -> tuple[Cached | None, int, float]:
    """Gives the parked file that saves the most time on this content, its tokens of use, and that time."""
    best: tuple[Cached | None, int, float] = (None, 0, 0.0)
    for cached in state.parked:
        tokens = cached.reusable(content, state.costs.sizes)
        if tokens >= LEAST_COPIED_TOKENS and cached.tokens <= room:
            saved = state.costs.compute(tokens) - _restore_seconds(state, cached)
            if saved > best[2]:
                best = (cached, tokens, saved)
    return best


def _eviction_cost(state: State, slot: Slot, survives: int) -> tuple[float, bool]:
    """Gives the seconds that displacing a slot's conversation will cost, and whether it is then parked.

    `survives` is how many of its tokens stay in the slot, as the newcomer's too.
    """
    cached, costs = slot.cached, state.costs
    if not cached.content.marks or survives >= cached.tokens:
        return 0.0, False
    _, in_files, saved_by_files = _best_parked(state, cached.content)
    chance = cached.return_probability
    without = chance * (costs.compute(cached.tokens) - max(saved_by_files, costs.compute(survives)))
    can_park = state.has_room_to_park(slot) and cached.tokens - max(survives, in_files) >= LEAST_COPIED_TOKENS
    parked = costs.save(cached.tokens, cached.content.turns) + chance * _restore_seconds(state, cached)
    return (parked, True) if can_park and parked < without else (without, False)


def _expected_returns(state: State, cached: Cached, request: SlotRequest) -> float:
    """Falls as time and other requests go by, so that finished conversations give way to those that go on."""
    requests = max(request.number - cached.used, 0) / (2 * len(state.slots) + 4)
    silence = max(request.arrived_at - cached.used_at, 0) / HALF_LIFE_SECONDS
    return float(_EXPECTED_RETURNS * 0.5 ** (requests + silence))


def _holds_little(cached: Cached) -> bool:
    return not cached.content.marks or cached.tokens < FEW_TOKENS


def _spare_slots(candidates: list[Slot], pushed_out: Eviction | None) -> list[Slot]:
    """Those that are empty or nearly so. Else, for a conversation that was pushed out, those silent for longer."""
    if empty := [slot for slot in candidates if _holds_little(slot.cached)]:
        return empty
    return [slot for slot in candidates if pushed_out and slot.cached.used < pushed_out.used]


def _in_engines_order(slots: list[Slot]) -> list[Slot]:
    """As llama-server takes free slots: the empty ones, then the longest unused."""
    return sorted(slots, key=lambda slot: (slot.cached.tokens > 0, slot.cached.used_at))


def _candidates(state: State, request: SlotRequest) -> list[Slot]:
    idle = state.idle
    if request.asked_slot is not None:
        return [slot for slot in idle if slot.id == request.asked_slot]
    if request.can_pin_slot or not idle:
        return idle
    alike = max(idle, key=lambda slot: slot.cached.content.shared_marks(request.content))
    shared = request.content.bytes_in(alike.cached.content.shared_marks(request.content))
    return [alike] if shared > _ENGINE_SIMILARITY * request.content.size else _in_engines_order(idle)[:1]


def reading_seconds(state: State, request: SlotRequest, choice: Choice) -> float:
    """How long the engine should take over the part of the prompt that is not cached."""
    reused = choice.reused if request.copyable else 0
    return state.costs.compute(max(request.content.size // BYTES_A_TOKEN - reused, 0))


def _wait_behind_prompts(state: State, slot: Slot) -> float:
    """The seconds for which the long prompts of lower slots will take every batch."""
    if state.long_prompt_seconds is None:
        return 0.0
    left = sum(max(each.reads_until - state.now, 0) for each in state.slots[: slot.id] if each.request)
    return left if left > state.long_prompt_seconds else 0.0


def _position_cost(state: State, slot: Slot, reading: float, others: list[Slot]) -> tuple[float, int]:
    """Gives the seconds that a slot's place costs this request and later ones, and its rank among equals.

    A prompt that takes long to read leaves the `others` below it, and short work starts from the lowest slot.
    Busy slots with a gap between them take a pass each, or on a patched engine a little longer.
    """
    busy = [each.id for each in state.slots if each.request]
    leaves_gap = state.pool is None and busy and all(abs(each - slot.id) > 1 for each in busy)
    seconds = _wait_behind_prompts(state, slot) + (
        state.costs.compute(LEAST_COPIED_TOKENS) if leaves_gap else 0
    )
    if state.long_prompt_seconds is None or reading <= state.long_prompt_seconds:
        return seconds, slot.id
    above = sum(each.id > slot.id for each in others) / len(state.slots)
    return seconds + reading * _NEWCOMER_PROBABILITY * above, -slot.id


def _best_slot(state: State, request: SlotRequest, candidates: list[Slot]) -> Choice:
    costs = state.costs
    # A file comes back whole, however little of it is of use.
    room = inf if state.pool is None else state.pool - sum(each.tokens for each in state.running)
    source, in_source, saved_by_source = _best_parked(state, request.content, room if request.copyable else 0)
    for slot in candidates:
        # The usual case: its own last turn is there, and all the rest of the conversation is new.
        own = slot.cached
        if own.content.turns and own.tokens >= in_source and request.content.extends(own.content):
            others = (each.cached.content for each in candidates if each is not slot)
            is_best = all(request.content.shared_marks(each) <= len(own.content.marks) for each in others)
            if is_best and not _wait_behind_prompts(state, slot):
                return Choice(slot, reused=own.tokens)
    pushed_out = state.eviction_of(request.content)
    spare = _spare_slots(candidates, pushed_out)
    tolerated = 0 if pushed_out else _SMALL_LOSS
    options = []
    for slot in candidates:
        in_place = slot.cached.reusable(request.content, costs.sizes)
        restores = saved_by_source > costs.compute(in_place)
        survives = 0 if restores else in_place
        loss, park = _eviction_cost(state, slot, survives)
        lost_tokens = slot.cached.tokens - survives if loss and not park else 0
        # Two that overwrite each other would go on doing so at every turn.
        needless = bool(spare) and slot not in spare and lost_tokens > tolerated * survives
        seconds = loss * _expected_returns(state, slot.cached, request)
        seconds -= saved_by_source if restores else costs.compute(in_place)
        choice = Choice(
            slot,
            source if restores else None,
            in_source if restores else in_place,
            park=(slot,) if park else (),
        )
        position, rank = _position_cost(
            state, slot, reading_seconds(state, request, choice), spare or candidates
        )
        options.append(((needless, seconds + position, rank), choice))
    return min(options, key=lambda option: option[0])[1]


def _worth_sharing(state: State, request: SlotRequest, choice: Choice) -> bool:
    """Whether the shared prefix is long, is not there yet, and would be cheaper to copy than to compute again.

    A client that puts a clock into its system prompt never sends the same one twice.
    """
    content, costs = request.content, state.costs
    tokens = content.prefix_size // BYTES_A_TOKEN
    found = choice.source or choice.slot.cached
    return (
        request.copyable
        and tokens >= LEAST_SHARED_TOKENS
        and not (choice.reused and found.content.shared_marks(content) >= content.prefix_marks)
        and costs.file_bytes(tokens, 0) <= state.most_parked_bytes
        and costs.restore(tokens, 0) < costs.compute(tokens)
        and (state.unused_prefixes < _MOST_UNUSED_PREFIXES or state.has_seen(content.prefix(), request))
    )


def worth_saving_prefix(state: State, prefix: Cached, wanted_by_others: bool) -> bool:
    """A prefix that only one conversation has used so far is saved only if that is cheap beside the gain."""
    costs = state.costs
    gain = costs.compute(prefix.tokens) - costs.restore(prefix.tokens, 0)
    return gain > 0 if wanted_by_others else costs.save(prefix.tokens, 0) < SECOND_TURN_PROBABILITY * gain


def fits(state: State, request: SlotRequest, beside: set[SlotRequest]) -> bool:
    """A request that is larger than everything runs alone. One that may take any slot runs beside its key's only."""
    if not beside:
        return True
    others = (each for each in beside if each.caller.key_id != request.caller.key_id)
    if any(each.may_take_any_slot or request.may_take_any_slot for each in others):
        return False
    if request.slots + sum(each.slots for each in beside) > len(state.slots):
        return False
    return state.pool is None or request.tokens + sum(each.tokens for each in beside) <= state.pool


def _to_clear(state: State, request: SlotRequest, choice: Choice, bystanders: list[Slot]) -> list[Slot]:
    """When a shared pool fills, the engine drops idle slots unsaved. These go first, the cheapest to lose."""
    if state.pool is None:
        return []
    own = max(request.tokens, choice.source.tokens if choice.source else 0)
    taken = own + sum(each.tokens for each in state.running)
    excess = taken + sum(slot.cached.tokens for slot in bystanders) - state.pool
    if excess <= 0:
        return []

    def loss(slot: Slot) -> float:
        return _eviction_cost(state, slot, 0)[0] * _expected_returns(state, slot.cached, request)

    clear = []
    for slot in sorted((slot for slot in bystanders if slot.cached.tokens), key=loss):
        if excess > 0:
            clear.append(slot)
            excess -= slot.cached.tokens
    return clear


def choose(state: State, request: SlotRequest) -> Choice | None:
    """None when the request cannot start now."""
    candidates = _candidates(state, request)
    if not candidates or len(state.idle) < request.slots or not fits(state, request, state.running):
        return None
    choice = _best_slot(state, request, candidates)
    share_prefix = _worth_sharing(state, request, choice)
    if request.slots == 1 and state.pool is None and not (share_prefix or request.may_take_any_slot):
        return choice
    others = _in_engines_order([slot for slot in state.idle if slot is not choice.slot])
    also, bystanders = others[: request.slots - 1], others[request.slots - 1 :]
    clear = _to_clear(state, request, choice, bystanders) if state.costs.sizes.possible else []
    if request.may_take_any_slot:
        clear += [slot for slot in bystanders if slot.key_ids - {request.caller.key_id} and slot not in clear]
    park = [slot for slot in (*also, *clear) if _eviction_cost(state, slot, 0)[1]]
    return choice._replace(
        share_prefix=share_prefix, also=tuple(also), clear=tuple(clear), park=(*choice.park, *park)
    )


def worth_keeping(state: State, slot: Slot) -> bool:
    """Whether to park a slot's conversation before the engine stops, given the room."""
    return (
        bool(state.most_parked_bytes)
        and _eviction_cost(replace(state, most_parked_bytes=sys.maxsize), slot, 0)[1]
    )
