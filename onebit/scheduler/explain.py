"""Saying in a few words where a request's cached tokens came from, or why there were few. Pure."""

from onebit.scheduler.fingerprint import Fingerprint
from onebit.scheduler.slot_choice import FEW_TOKENS, Choice
from onebit.scheduler.state import State

_A_FIRST_EXCHANGE = 2
NOT_WORTH_COPYING = "computed again, since its cache was in use or slower to copy"


def _change(content: Fingerprint, known: list[Fingerprint], found_marks: int) -> str | None:
    """Looks for a conversation that went the same way for at least `found_marks`, and then another."""
    shared = max((content.shared_marks(each) for each in known if not content.extends(each)), default=0)
    same = content.turns_in(shared)
    return f"changed at message {same + 1}" if same and shared >= found_marks else None


def _why_not_found(state: State, content: Fingerprint, known: list[Fingerprint]) -> str:
    if any(each.turns and content.extends(each) for each in known):
        return NOT_WORTH_COPYING
    if loss := state.eviction_of(content):
        return loss.reason
    if change := _change(content, known, 0):
        return change
    if content.turns > _A_FIRST_EXCHANGE and any(each.opening == content.opening for each in known):
        return "changed in its tools or system prompt"
    return "new conversation"


def explain(state: State, content: Fingerprint, choice: Choice, place: str) -> str:
    """`place` is where the choice's source is parked."""
    found = (choice.source or choice.slot.cached).content
    continues = choice.reused and found.turns and content.extends(found)
    if continues and not choice.source:
        return "continued in its slot"
    contents = [*(slot.cached.content for slot in state.slots), *(each.content for each in state.parked)]
    if continues:
        change = _change(content, contents, len(found.marks))
        return (
            f"{change}; what came before brought back from {place}"
            if change
            else f"brought back from {place}"
        )
    reason = _why_not_found(state, content, contents)
    if choice.reused < FEW_TOKENS:
        return reason
    return f"{reason}; shared start {'copied' if choice.source else 'in its slot'}"


def shortfall(said: str, expected: int, cached_tokens: int) -> str:
    """Corrects what was said, once the engine has told how much it really reused."""
    if expected >= FEW_TOKENS and cached_tokens < expected // 2:
        return f"{said}, but the engine reused little: the template may render earlier turns anew"
    return said
