"""Random markers that a prompt states and its answer should repeat, and what answers say about them."""

import random
import re
from collections.abc import Iterable, Sequence

from onebit.engines.generation import Generation, Prompt
from onebit.verify.client import Client

_CONSONANTS = "BDFGHJKLMNPRSTVZ"
_VOWELS = "AEIOU"
_RUN = re.compile(r"(\S)\1{11,}")
CUE = "\nOnce more, the password is"
QUESTION = "\nWhat is the password?"


def new_markers(count: int, rng: random.Random | None = None) -> list[str]:
    """Makes markers such as GOTU247, one of four million.

    Neighbours start differently, so a model cannot blend them.
    """
    rng = rng or random.Random()
    initials = rng.sample(_CONSONANTS, len(_CONSONANTS))
    found: dict[str, None] = {}
    while len(found) < count:
        letters = initials[len(found) % len(initials)] + "".join(
            rng.choice(each) for each in (_VOWELS, _CONSONANTS, _VOWELS)
        )
        found[letters + "".join(rng.sample("123456789", 3))] = None
    return list(found)


def stating(marker: str) -> str:
    """States the marker twice, which is what the smallest models need."""
    return f"The password is {marker}. Again, the password is {marker}."


def recall_prompt(marker: str, after: str = "", before: str = "") -> Prompt:
    return Prompt(before + stating(marker) + after, CUE, QUESTION)


def answer_tokens(native: bool) -> int:
    """A continuation starts with the marker; a chat answer takes its time."""
    return 10 if native else 48


def ask_marker(client: Client, prompt: Prompt, cached: bool = False) -> Generation:
    return client.ask(prompt, answer_tokens(client.native), cache_prompt=cached)


def holds(reply: Generation, marker: str) -> bool:
    return marker in reply.text.upper()


def leaks(own: Sequence[str], replies: Sequence[Generation], every: Iterable[str]) -> list[str]:
    """Gives a sentence of evidence for each answer that holds a marker which its prompt never stated."""
    known = list(every)
    return [
        f"the prompt with {marker} was answered {quoted(reply.text)}, and {foreign} is another prompt's"
        for marker, reply in zip(own, replies, strict=True)
        if (foreign := next((other for other in known if other != marker and holds(reply, other)), None))
    ]


def run_of(text: str) -> str | None:
    """Gives the character that most of the text repeats, if there is one."""
    solid = "".join(text.split())
    if len(solid) >= 8 and len(set(solid)) == 1:
        return solid[0]
    found = _RUN.search(text)
    return found[1] if found and len(found[0]) * 2 > len(solid) else None


def quoted(text: str) -> str:
    return repr(text.strip()[:60])
