"""Which of the waiting requests goes next. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain

from onebit.scheduler.slot_choice import FEW_TOKENS, Choice, choose, fits
from onebit.scheduler.state import Party, SlotRequest, State

PATIENCE_SECONDS = 30
"""After this long, a request is passed only by those that cannot delay it."""


def _is_in_a_slot(state: State, request: SlotRequest) -> bool:
    return any(
        slot.cached.content.turns and request.content.extends(slot.cached.content) for slot in state.idle
    )


def _awaits_shared_prefix(state: State, request: SlotRequest) -> bool:
    """The usual reason to wait, told without weighing slots, since hundreds may be waiting for one prefix."""
    content = request.content
    if not request.copyable or not any(
        each.is_shared_prefix and content.extends(each.content) for each in state.pending_caches
    ):
        return False
    at_hand = chain((slot.cached for slot in state.idle), state.parked)
    return not any(content.extends(cached.content) for cached in at_hand)


def _better_cache_is_pending(state: State, request: SlotRequest, choice: Choice, waited: float) -> bool:
    """Whether much more of the prompt is about to be at hand, so that starting now would compute it twice."""
    sizes, enough = state.costs.sizes, choice.reused + FEW_TOKENS
    if request.copyable and any(
        cached.reusable(request.content, sizes) >= enough for cached in state.pending_caches
    ):
        return True
    for slot in state.slots:
        if slot.request and request.asked_slot is None and request.content.extends(slot.request.content):
            # Its own last turn, or its own first try, is ending. Waiting must not cost more than it saves.
            is_ending = slot.winding_down or request.content.turns > slot.request.content.turns
            gain = slot.cached.reusable(request.content, sizes) - choice.reused
            if is_ending and waited < min(state.costs.compute(gain), PATIENCE_SECONDS):
                return True
    return False


def _could_delay(state: State, request: SlotRequest, choice: Choice, overdue: SlotRequest) -> bool:
    """False when the overdue request can start once its sender's earlier ones have ended, whatever this does."""
    later = {
        each for each in state.running if each.number > overdue.number or each.parties != overdue.parties
    }
    takes_its_slot = any(slot.id == overdue.asked_slot for slot in (choice.slot, *choice.also))
    return takes_its_slot or not fits(state, overdue, later | {request})


def _in_turn(state: State, waiting: Sequence[SlotRequest]) -> list[SlotRequest]:
    """Keys take turns, and within a key its end users: first who has the fewest slots, then who has waited longest.

    Of one sender's requests, the overdue come first, then those whose conversation is in a slot, each by arrival.
    """
    held = Counter(party for slot in state.slots if slot.request for party in slot.request.parties)
    places: dict[Party, tuple[int, float]] = {}
    for request in sorted(waiting, key=lambda each: each.arrived_at):
        for party in request.parties:
            if party not in places:
                places[party] = held[party], max(request.arrived_at, state.last_start.get(party, 0))

    def rank(request: SlotRequest) -> tuple[object, ...]:
        key, user = request.parties
        is_overdue = state.now - request.arrived_at > PATIENCE_SECONDS
        urgency = 0 if is_overdue else 1 if _is_in_a_slot(state, request) else 2
        return places[key], places[user], urgency, request.number

    return sorted(waiting, key=rank)


def next_to_start(
    state: State, waiting: Sequence[SlotRequest], awaiting_token_count: Mapping[int, Party]
) -> tuple[SlotRequest, Choice] | None:
    """Picks the first in turn that can start.

    `awaiting_token_count` has the number and the sender of each request that is still being read or counted. A slot
    is left for each of a sender's earlier ones, so that its order survives a load, after which all are counted at once.
    """
    free = len(state.idle)
    if not free:
        return None
    first_overdue = None
    for request in _in_turn(state, waiting) if len(waiting) > 1 else waiting:
        waited, sender = state.now - request.arrived_at, request.parties[1]
        has_slot = sum(at < request.number and of == sender for at, of in awaiting_token_count.items()) < free
        choice = choose(state, request) if has_slot and not _awaits_shared_prefix(state, request) else None
        if choice:
            delays = first_overdue is not None and _could_delay(state, request, choice, first_overdue)
            if not delays and not _better_cache_is_pending(state, request, choice, waited):
                return request, choice
        if first_overdue is None and waited > PATIENCE_SECONDS:
            first_overdue = request
    return None
