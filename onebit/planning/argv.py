"""Reading and editing a list of llama-server arguments by meaning, whatever their spelling."""

from collections.abc import Collection, Sequence

from onebit.planning.flags import Flags, parse


def flags_of(argv: Sequence[str]) -> Flags:
    """The flags of a whole command line, whose first word is the program."""
    return Flags(parse(argv[1:], "the plan", None))


def without(args: Sequence[str], keys: Collection[str]) -> tuple[str, ...]:
    """The arguments less the flags with these keys, and their values."""
    return tuple(word for each in parse(args, "args", None) if each.key not in keys for word in each.words)
