"""Spelling each flag the way that one engine wants it, and refusing what that engine lacks."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from onebit.engines.llama.planning.flag_table import BUILT_IN, FlagTable
from onebit.engines.llama.planning.flags import Flag, flag
from onebit.errors import UsageError, did_you_mean

_OLD_LOADING = ("--mmap", "--mlock", "--direct-io")
_OLD_SPELLING = {
    "auto": (),
    "none": ("--no-mmap",),
    "mmap": ("--mmap",),
    "mlock": ("--no-mmap", "--mlock"),
    "mmap+mlock": ("--mmap", "--mlock"),
    "dio": ("--direct-io",),
}
_OTHER_ENGINE = "Change it, or pick an engine that has it with --engine."


def as_load_mode(flags: list[Flag]) -> list[Flag]:
    """Older engines' three switches are one setting, so they merge with `--load-mode` as one."""
    old = {each.key: each for each in flags if each.key in _OLD_LOADING}
    if not old:
        return flags
    mapped = old["--mmap"].on if "--mmap" in old else True
    if "--direct-io" in old and old["--direct-io"].on:
        mode = "dio"
    elif "--mlock" in old:
        mode = "mmap+mlock" if mapped else "mlock"
    else:
        mode = "mmap" if mapped else "none"
    *_, last = (each for each in flags if each.key in _OLD_LOADING)
    why = f"How to load: {' '.join(each.spelling for each in old.values())}."
    merged = flag("--load-mode", mode, last.source, why)
    return [
        merged if each is last else each for each in flags if each is last or each.key not in _OLD_LOADING
    ]


def spell(flags: Iterable[Flag], engine: FlagTable | None) -> Iterator[Flag]:
    for each in flags:
        if engine is None:
            yield each
        elif each.key == "--load-mode" and not engine.accepts(each.key) and each.value in _OLD_SPELLING:
            yield from spell(
                (flag(name, None, each.source, each.why) for name in _OLD_SPELLING[each.value]), engine
            )
        elif name := _accepted_name(each, engine):
            _check_value(each, name, engine)
            yield replace(each, spelling=name)
        elif not each.optional:
            raise _lacking(each, engine)


def _accepted_name(found: Flag, engine: FlagTable) -> str | None:
    known = BUILT_IN.find(found.key)
    aliases = (known.names if found.on else known.negatives) if known else ()
    return next((name for name in (found.spelling, *aliases) if engine.accepts(name)), None)


def _check_value(found: Flag, name: str, engine: FlagTable) -> None:
    spec = engine.find(name)
    if spec and spec.choices and not set(found.value.split(",")) <= set(spec.choices):
        raise UsageError(
            f"This engine has no {name} {found.value} (from {found.source}); it takes {', '.join(spec.choices)}.",
            _OTHER_ENGINE,
        )


def _lacking(found: Flag, engine: FlagTable) -> UsageError:
    if spec := engine.find(found.spelling):
        advice = f"The engine says: {spec.removed}." if spec.removed else _OTHER_ENGINE
        return UsageError(f"This engine has removed {found.spelling} (from {found.source}).", advice)
    accepted = (name for each in engine.specs if each.removed is None for name in each.spellings)
    return UsageError(
        f"This engine has no flag {found.spelling} (from {found.source}).",
        did_you_mean(found.spelling, accepted) + _OTHER_ENGINE,
    )
