"""llama-server flags as values: read from arguments, and merged so that each appears once."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from onebit.config import values as typed
from onebit.config.layers import ONEBIT, Source, derived
from onebit.engines.llama.planning.flag_table import BUILT_IN, FlagSpec, FlagTable, normal_name
from onebit.errors import UsageError

# The engine adds these up when they are repeated, and reads each as a list with commas.
JOINED = (
    "--override-kv",
    "-ot",
    "--spec-draft-override-tensor",
    "--lora",
    "--lora-scaled",
    "--control-vector",
    "--control-vector-scaled",
    "--shard",
    "--spec-type",
    "--tags",
    "--alias",
    "--rpc",
)
_REPEATED = ("-l", "-r", "--dry-sequence-breaker")
# The least value of each flag that takes a count.
_LEAST_COUNTS = {
    "-np": 1,
    "-c": 0,
    "-fitc": 0,
    "-b": 1,
    "-ub": 1,
    "--kv-unified-per-slot": 1,
    "--spec-draft-n-max": 0,
}
DEFAULT_BATCH, DEFAULT_UBATCH = 2048, 512
"""The engine's own -b and -ub."""
LOOKS_LIKE_FLAG = re.compile(r"--?[A-Za-z]")


@dataclass(frozen=True)
class Flag:
    key: str
    """The same for every spelling of a flag, its negative forms included."""
    values: tuple[str, ...]
    source: Source
    why: str
    spelling: str
    on: bool = True
    optional: bool = False
    """onebit's own nicety, left out for an engine that lacks it."""

    @property
    def value(self) -> str:
        return " ".join(self.values)

    @property
    def words(self) -> tuple[str, ...]:
        return (self.spelling, *self.values)


def flag(name: str, value: object, source: Source, why: str, *, optional: bool = False) -> Flag:
    """A flag that onebit knows. A value of None makes it a switch."""
    spec = BUILT_IN.find(name)
    assert spec, name
    given = () if value is None else (str(value),)
    return Flag(spec.names[0], given, source, why, name, name not in spec.negatives, optional)


class Flags:
    """Flags in order, later ones replacing earlier ones of the same key."""

    def __init__(self, flags: Sequence[Flag] = ()) -> None:
        self._flags: dict[tuple[str, ...], Flag] = {}
        for each in flags:
            self.set(each)

    def __iter__(self) -> Iterator[Flag]:
        return iter(self._flags.values())

    def copy(self) -> "Flags":
        return Flags(list(self))

    def set(self, new: Flag) -> None:
        old = self.get(new.key)
        if old and new.key in JOINED:
            new = replace(new, values=(_joined(new.key, old, new),))
        elif old and new.key == "--chat-template-kwargs":
            new = replace(new, values=(_merged_objects(old.value, new.value),))
        self._flags[(new.key, *new.values) if new.key in _REPEATED else (new.key,)] = new

    def default(self, new: Flag) -> None:
        if not self.get(new.key):
            self.set(new)

    def remove(self, key: str) -> None:
        self._flags.pop((key,), None)

    def get(self, key: str) -> Flag | None:
        return self._flags.get((key,))

    def text(self, key: str, default: str = "") -> str:
        return found.value if (found := self.get(key)) else default

    def number(self, key: str, default: int) -> int:
        found = self.text(key)
        return int(found) if re.fullmatch(r"-?\d{1,12}", found, re.ASCII) else default

    def real(self, key: str) -> float:
        """0 when absent, or not a plain positive number."""
        found = self.text(key)
        return float(found) if re.fullmatch(r"\d{1,9}\.?\d{0,9}|\.\d{1,9}", found, re.ASCII) else 0.0

    def is_on(self, key: str, default: bool = False) -> bool:
        return found.on if (found := self.get(key)) else default


def _joined(key: str, old: Flag, new: Flag) -> str:
    """The engine takes the first entry that matches, so the stronger layer's must win that place."""
    before, after = old.value.split(","), new.value.split(",")
    if key == "--override-kv":
        names = {entry.partition("=")[0] for entry in after}
        before = [entry for entry in before if "=" not in entry or entry.partition("=")[0] not in names]
    elif key in ("-ot", "--spec-draft-override-tensor") and old.source != new.source:
        before, after = after, before
    elif key == "--spec-type":
        # There is one draft model, so a stronger layer's draft type replaces a weaker one's.
        replaced = old.source != new.source and "draft-" in new.value
        before = [each for each in before if each != "none" and not (replaced and each.startswith("draft-"))]
    return ",".join(dict.fromkeys(before + after))


def _merged_objects(old: str, new: str) -> str:
    """The engine merges repeated JSON objects key by key. Other text is left for the engine to refuse."""
    try:
        return json.dumps({**json.loads(old), **json.loads(new)}, ensure_ascii=False)
    except (ValueError, TypeError, RecursionError):
        return new


def lookup(name: str, engine: FlagTable | None) -> tuple[str, FlagSpec | None]:
    """A flag's key, and its description by the engine or else by onebit."""
    spec = engine.find(name) if engine else None
    spellings = (name, *(spec.spellings if spec else ()))
    known = next(filter(None, map(BUILT_IN.find, spellings)), None)
    either = known or spec
    return (either.names[0] if either else name), (spec if spec and not spec.removed else either)


def parse(words: Sequence[str], source: Source, engine: FlagTable | None) -> list[Flag]:
    flags: list[Flag] = []
    rest = list(reversed(words))
    while rest:
        typed_name, equals, inline = rest.pop().partition("=")
        if not LOOKS_LIKE_FLAG.match(typed_name):
            after = f" after {flags[-1].spelling}" if flags else ""
            raise UsageError(
                f"The llama-server arguments of {source} have a value{after} that belongs to no flag.",
                "Put each flag and each value in an item of its own, and quote values that hold spaces.",
            )
        name = normal_name(typed_name)
        key, spec = lookup(name, engine)
        on = not (spec and name in spec.negatives)
        values = [inline] if equals else []
        flag_follows = not rest or bool(LOOKS_LIKE_FLAG.match(rest[-1]))
        if spec is None:
            while rest and not LOOKS_LIKE_FLAG.match(rest[-1]):
                values.append(rest.pop())
        elif key == "-fa" and not values and flag_follows:
            values = ["on"]
        else:
            while len(values) < spec.arity and rest and lookup(rest[-1], engine)[1] is None:
                values.append(rest.pop())
            if len(values) != spec.arity:
                wanted = ("no value", "a value", "two values")[spec.arity]
                raise UsageError(f"{name} in {source} takes {wanted}.", "See `llama-server --help`.")
        flags.append(
            _with_normal_value(Flag(key, tuple(values), source, "Passed through to the engine.", name, on))
        )
    return flags


def _with_normal_value(found: Flag) -> Flag:
    """Rules must see a value as the engine will, and the engine reads `32k` as 32."""
    text = found.value.strip().lower()
    try:
        if found.key == "-np" and text == "-1":
            text = "4"
        if found.key in _LEAST_COUNTS:
            most = 256 if found.key == "-np" else 2**31 - 1
            return replace(found, values=(str(typed.count(text, _LEAST_COUNTS[found.key], most)),))
        if found.key == "-fa" and text in ("auto", "-1"):
            return replace(found, values=("auto",))
        if found.key in ("-fa", "-fit"):
            return replace(found, values=("on" if typed.truth(text) else "off",))
    except ValueError as error:
        raise UsageError(
            f"{found.spelling} in {found.source} cannot be {found.value!r}.", f"Give {error}."
        ) from None
    return found


def flags_of(argv: Sequence[str]) -> Flags:
    """The flags of a whole command line, whose first word is the program."""
    return Flags(parse(argv[1:], ONEBIT, None))


def without(args: Sequence[str], keys: Collection[str]) -> tuple[str, ...]:
    """The arguments less the flags with these keys, and their values."""
    return tuple(
        word for each in parse(args, derived("args"), None) if each.key not in keys for word in each.words
    )
