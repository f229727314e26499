"""A command and its environment, as they are run and as they are shown."""

import shlex
from collections.abc import Mapping, Sequence


def shell_command(argv: Sequence[str], env: Mapping[str, str | None]) -> str:
    """A line to paste into a shell."""
    unset = [word for name, value in env.items() if value is None for word in ("-u", name)]
    assigned = [f"{name}={value}" for name, value in env.items() if value is not None]
    return shlex.join([*(["env"] if env else []), *unset, *assigned, *argv])


def applied(changes: Mapping[str, str | None], inherited: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in {**inherited, **changes}.items() if value is not None}
