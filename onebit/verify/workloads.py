"""Made-up text of any length. Every prompt differs, so no cache can answer one from another."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from onebit.engines.generation import Prompt
from onebit.server.markers import ADJECTIVES, PEOPLE, PLACES, sentence
from onebit.verify.client import Client

TASKS = {"prose": ("essay",), "code-edit": ("change-constant", "rename", "add-docstrings", "add-function")}
"""The tasks of each workload. One measurement runs every one of them, so no task is picked for its result."""

_THINGS = "order user item price record event file task account report message invoice".split()
_FIELDS = "size weight count level score amount length rank".split()
_BODIES = (
    "    total = 0\n    for {a} in {a}s:\n        total += {a}.{f} * {n}\n    return total\n",
    '    if not {a}s:\n        raise ValueError("no {a} for this {b}")\n    return {a}s[0].{f} + {n}\n',
    "    found = [{a} for {a} in {a}s if {a}.{f} > {n}]\n    {b}.{g} = len(found)\n    return found\n",
    '    table = {{}}\n    for {a} in {a}s:\n        table[{a}.{f}] = {b}["{g}"] + {n}\n    return table\n',
    "    while len({a}s) > {n}:\n        {b}.{g} -= {a}s.pop().{f}\n    return {b}\n",
)
_SAMPLE_CHARACTERS = 500
_EDIT_FRAME_TOKENS = 76
_SHINGLE = 40


def function(rng: random.Random, b: str = "event") -> str:
    """Writes a function whose second parameter, which its name has too, is `b`."""
    a, (f, g) = rng.choice([thing for thing in _THINGS if thing != b]), rng.sample(_FIELDS, 2)
    body = rng.choice(_BODIES).format(a=a, b=b, f=f, g=g, n=rng.randrange(2, 99))
    return f"def {a}_{f}_by_{b}({a}s, {b}):\n{body}\n"


def _edit(task: str, code: str, thing: str, rng: random.Random) -> tuple[str, str]:
    """Says what is to change, and begins the edited file, so that a small model carries the edit out."""
    heading, _, rest = code.partition("def ")
    signature = f"def {rest.partition(':')[0]}:\n"
    if task == "change-constant":
        return "LIMIT changed", f"LIMIT = {rng.randrange(50, 100)}\n\n{signature.partition('(')[0]}("
    if task == "rename":
        return f"{thing} renamed to entry everywhere", heading + signature.replace(thing, "entry") + "   "
    if task == "add-docstrings":
        return "a docstring in each function", f'{heading}{signature}    """'
    return "a new first function", f"{heading}def save_{thing}({thing}, path):\n    with open("


@dataclass(frozen=True)
class PromptWriter:
    """Writes to a size in the server's own tokens."""

    client: Client
    _rates: dict[str, float] = field(default_factory=dict, init=False)
    """Tokens a character, by kind of text, for a server that has no tokenizer route."""

    def _count(self, text: str, kind: str) -> int:
        if self.client.native:
            return len(self.client.tokenize(text))
        if kind not in self._rates:
            # Two requests, so that the chat template's own tokens cancel out.
            sample = (text * _SAMPLE_CHARACTERS)[:_SAMPLE_CHARACTERS]
            short, long = (self.client.ask(Prompt(each), 1).prompt_tokens or 0 for each in ("a", sample))
            self._rates[kind] = (long - short) / len(sample) if short and long > short else 0.3
        return round(len(text) * self._rates[kind])

    def fill(self, rng: random.Random, tokens: int, unit: Callable[[random.Random], str] = sentence) -> str:
        """Writes whole lines or words, up to that many tokens and close to it."""
        if tokens < 4:
            return ""
        kind, separator, slack = ("prose", " ", 2) if unit is sentence else ("code", "\n", 12)
        source, best, length = "", "", tokens * 4
        for _ in range(8):
            while len(source) <= max(length, _SAMPLE_CHARACTERS):
                source += unit(rng)
            end = source.rfind(separator, 0, length)
            text = source[: max(end, 0)]
            counted = self._count(text or source[:length], kind)
            if counted <= tokens:
                best = max(best, text, key=len)
                if counted >= tokens * 0.98 - slack:
                    break
            scaled = len(text or source[:length]) * tokens // max(counted, 1)
            length = max(min(scaled, tokens * 16), 1)
        return best

    def prompt(self, task: str, rng: random.Random, tokens: int) -> Prompt:
        """Writes a prompt of about that length, which is unlike any other from its first tokens on."""
        label = rng.randrange(10**5, 10**6)
        if task == "essay":
            notes = self.fill(rng, tokens - 28)
            topic = f"the {rng.choice(ADJECTIVES)} {rng.choice(PLACES)} and its {rng.choice(PEOPLE)}"
            return Prompt(
                f"{label}. Notes:{notes}\n\n",
                f"An essay on the history of {topic}:\n\nTo understand why",
                f"Write a long essay on the history of {topic}.",
            )
        thing = rng.choice(_THINGS)
        write = partial(function, b=thing)
        functions = self.fill(rng, tokens - _EDIT_FRAME_TOKENS, write) or write(rng)
        code = f"LIMIT = {rng.randrange(10, 50)}\n\n{functions}"
        change, start = _edit(task, code, thing, rng)
        return Prompt(
            f"{label}.py, before:\n```python\n{code}\n```\n",
            f"The same file, with {change}:\n```python\n{start}",
            f"Print the whole file again, with {change}.",
        )


def loops(text: str) -> bool:
    """Whether an answer mostly repeats itself, which any n-gram draft predicts for free."""
    pieces = [text[at : at + _SHINGLE] for at in range(len(text) - _SHINGLE + 1)]
    return len(pieces) >= _SHINGLE and len(set(pieces)) < 0.6 * len(pieces)
