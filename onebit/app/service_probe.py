"""Reading and planning a unit's setup as the unit will: as its user, from `/`, with only its variables."""

import json
import os
import pwd
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from onebit.config import folders, profiles
from onebit.config.layers import COMMAND_LINE, Layer, Stack
from onebit.config.schema import Settings
from onebit.desktop.environment import DEFAULT_PATH, onebit_command
from onebit.errors import OnebitError, UsageError, error_for_exit

_DEADLINE = 300
_FIELDS = ("host", "port", "api_key_file", "drain_timeout")


class UnreachableError(UsageError):
    """The unit's user cannot run this onebit."""


@dataclass(frozen=True)
class Target:
    """What is to be served."""

    profiles: tuple[str, ...] = ()
    everything: bool = False
    worker: bool = False


@dataclass(frozen=True)
class Facts:
    host: str
    port: int
    api_key_file: str | None
    drain_timeout: float
    profiles: list[str]
    """Each as a name or an absolute path, which means the same from any folder."""
    description: str
    folders: list[str]
    programs: list[str]
    """What `llama_server` comes to."""
    warnings: list[list[str]]
    """Message and hint."""


def lasting_name(typed: str) -> str:
    path = profiles.find(typed)
    return path.stem if profiles.available().get(path.stem) == path else str(path)


def _stacks(target: Target) -> list[Stack]:
    named, found = [profiles.stack(name) for name in target.profiles], []
    for name in profiles.available() if target.everything else ():
        with suppress(UsageError):
            found.append(profiles.stack(name))
    return named + [each for each in found if each.source("model").startswith("profile ")] or [
        profiles.stack()
    ]


def _server_settings(stacks: list[Stack]) -> Settings:
    """A profile's value beats config.yaml's. Planning is what refuses profiles that disagree."""
    given = [(key, *stack.given[key]) for stack in stacks for key in _FIELDS if key in stack.given]
    given.sort(key=lambda each: each[2].startswith("profile "))
    return Settings(**{key: value for key, value, _ in given})


def _demand_state_folder() -> None:
    state = folders.state_dir()
    nearest = next(each for each in (state, *state.parents) if os.path.exists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(
            f"The server's user cannot write its logs to {state}.",
            "Give that user a home folder, or set ONEBIT_HOME to a folder that it owns.",
        )


def gather(target: Target, plan: bool) -> Facts:
    """The facts as this process sees them. With `plan`, raises what the start would."""
    stacks = _stacks(target)
    settings, warnings = _server_settings(stacks), []
    if plan:
        _demand_state_folder()
    if plan and target.worker:
        from onebit.app.worker import plan_worker

        warnings = [[each.message, each.hint] for each in plan_worker(stacks[0]).warnings]
    elif plan:
        from onebit.app.serving import plan_server

        server = plan_server(target.profiles, target.everything, Layer(COMMAND_LINE, {}))
        settings = server.settings
        warnings = [[each.message, each.hint] for setup in server.setups for each in setup.plan.warnings]
        warnings += [[why, ""] for why in server.skipped]
    return Facts(
        **{key: getattr(settings, key) for key in _FIELDS},
        profiles=[lasting_name(name) for name in target.profiles],
        description=stacks[0].settings.description if len(target.profiles) == 1 else "",
        folders=[str(folders.cache_dir()), str(folders.state_dir())],
        programs=[each.settings.llama_server for each in stacks if each.settings.llama_server],
        warnings=warnings,
    )


def probe(
    target: Target,
    plan: bool,
    environment: Mapping[str, str],
    user: pwd.struct_passwd | None = None,
    groups: tuple[int, ...] = (),
) -> Facts:
    """`gather`, in a process like the unit's. Only root can become another `user`."""
    identity: dict[str, Any] = {}
    if user and os.geteuid() == 0:
        extra = sorted({*os.getgrouplist(user.pw_name, user.pw_gid), *groups})
        identity = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": extra}
    base = {"PATH": DEFAULT_PATH, "HOME": user.pw_dir if user else str(Path.home()), "LANG": "C.UTF-8"}
    command = onebit_command(module=__spec__.name)
    cannot_run = f"{user.pw_name if user else 'A unit'} cannot run {command[0]}"
    fix = "Install onebit, and the Python under it, where that user can read them, such as under /opt."
    try:
        done = subprocess.run(
            command,
            input=json.dumps({"target": asdict(target), "plan": plan}),
            env=base | dict(environment),
            cwd="/",
            capture_output=True,
            errors="replace",
            timeout=_DEADLINE,
            **identity,
        )
    except OSError as error:
        raise UnreachableError(f"{cannot_run}: {error.strerror}.", fix) from None
    except subprocess.TimeoutExpired:
        raise OnebitError(f"Planning took over {_DEADLINE} s.", "Try `onebit plan` to see why.") from None
    try:
        answer = json.loads(done.stdout)
    except ValueError:
        last = done.stderr.strip().rpartition("\n")[2]
        raise UnreachableError(f"{cannot_run} -m onebit: {last}", fix) from None
    if done.returncode:
        raise error_for_exit(done.returncode)(answer["message"], answer["hint"])
    return Facts(**answer)


def _main() -> int:
    asked = json.load(sys.stdin)
    target = Target(**asked["target"] | {"profiles": tuple(asked["target"]["profiles"])})
    try:
        print(json.dumps(asdict(gather(target, asked["plan"]))))
    except OnebitError as error:
        failure = error
    except OSError as error:
        failure = UsageError(f"{error.filename}: {error.strerror}.", "Let the unit's user reach that path.")
    else:
        return 0
    print(json.dumps(failure.to_json()))
    return failure.exit_code


if __name__ == "__main__":
    sys.exit(_main())
