"""Random markers that a prompt states and its answer should repeat, the filler around them, and tests of answers."""

import random
import re
from collections.abc import Sequence

from onebit.engines.generation import Generation, Prompt

_CONSONANTS = "BDFGHJKLMNPRSTVZ"
_VOWELS = "AEIOU"
_RUN = re.compile(r"(\S)\1{11,}")
_CUE = "\nOnce more, the password is"
QUESTION = "\nWhat is the password?"
PEOPLE = "farmer teacher sailor baker doctor painter miller hunter driver singer judge nurse".split()
_VERBS = "watched passed painted found visited reached left measured described repaired crossed".split()
ADJECTIVES = "old quiet narrow green distant broken busy small cold famous empty bright".split()
PLACES = "river mill garden bridge market harbour forest tower road valley station island".split()
_TIMES = "morning evening winter summer spring autumn night afternoon".split()


def new_markers(count: int) -> list[str]:
    """Makes markers such as GOTU247, one of four million.

    Neighbours start differently, so a model cannot blend them.
    """
    rng = random.Random()
    initials = rng.sample(_CONSONANTS, len(_CONSONANTS))
    found: dict[str, None] = {}
    while len(found) < count:
        initial = initials[len(found) % len(initials)]
        letters = map(rng.choice, (_VOWELS, _CONSONANTS, _VOWELS))
        found["".join((initial, *letters, *rng.sample("123456789", 3)))] = None
    return list(found)


def slots_with_gaps(slots: int) -> list[int]:
    """All but every third, counted from the last but one: 0, 1 and 3 of four. Two slots can have no gap."""
    return [slot for slot in range(slots) if slots < 3 or (slots - 2 - slot) % 3]


def statement(marker: str) -> str:
    """States the marker twice, which is what the smallest models need."""
    return f"The password is {marker}. Again, the password is {marker}."


def recall_prompt(marker: str, after: str = "", before: str = "") -> Prompt:
    return Prompt(before + statement(marker) + after, _CUE, QUESTION)


def sentence(rng: random.Random) -> str:
    """Writes a sentence of filler, to make a prompt longer."""
    who, deed, kind, place, when = map(rng.choice, (PEOPLE, _VERBS, ADJECTIVES, PLACES, _TIMES))
    return rng.choice(
        (
            f" The {who} {deed} the {kind} {place}.",
            f" One {when} a {who} {deed} the {place}.",
            f" In the {when} the {place} was {kind}.",
            f" A {kind} {place} was {deed} by the {who}.",
        )
    )


def answer_tokens(*, native: bool) -> int:
    """A continuation starts with the marker; a chat answer has other words before it."""
    return 10 if native else 48


def has_marker(reply: Generation, marker: str) -> bool:
    return marker in reply.text.upper()


def leaks(own: Sequence[str], replies: Sequence[Generation], every: Sequence[str]) -> list[str]:
    """Gives a sentence of evidence for each answer that holds a marker which its prompt never stated."""
    return [
        f"the prompt with {marker} was answered {quoted(reply.text)}, and {foreign} is another prompt's"
        for marker, reply in zip(own, replies, strict=True)
        if (foreign := next((other for other in every if other != marker and has_marker(reply, other)), None))
    ]


def repeated_character(text: str) -> str | None:
    """Gives the character that most of the text repeats, if there is one."""
    solid = "".join(text.split())
    if len(solid) >= 8 and len(set(solid)) == 1:
        return solid[0]
    found = _RUN.search(text)
    return found[1] if found and len(found[0]) * 2 > len(solid) else None


def quoted(text: str) -> str:
    return repr(text.strip()[:60])
