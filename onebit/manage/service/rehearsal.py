"""Reading and planning a unit's setup as the unit will: as its user, from `/`, with only its variables."""

import json
import os
import pwd
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from onebit.errors import OnebitError, UsageError, error_for_exit
from onebit.manage.service.environment import DEFAULT_PATH
from onebit.manage.service.setups import Caution, Selection, Summary, summarise
from onebit.server.background import onebit_command

_DEADLINE = 300


class CannotRunError(UsageError):
    """The unit's user cannot run this onebit."""


def rehearse(
    selection: Selection,
    environment: Mapping[str, str],
    user: pwd.struct_passwd | None = None,
    groups: tuple[int, ...] = (),
    plan: bool = False,
) -> Summary:
    """Runs `summarise` in a process like the unit's. Only root can become another `user`."""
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
            input=json.dumps({"selection": asdict(selection), "plan": plan}),
            env=base | dict(environment),
            cwd="/",
            capture_output=True,
            errors="replace",
            timeout=_DEADLINE,
            **identity,
        )
    except OSError as error:
        raise CannotRunError(f"{cannot_run}: {error.strerror}.", fix) from None
    except subprocess.TimeoutExpired:
        raise OnebitError(f"Planning took over {_DEADLINE} s.", "Try `onebit plan` to see why.") from None
    try:
        answer = json.loads(done.stdout)
    except ValueError:
        last = done.stderr.strip().rpartition("\n")[2]
        raise CannotRunError(f"{cannot_run} -m onebit: {last}", fix) from None
    if done.returncode:
        raise error_for_exit(done.returncode)(answer["message"], answer["hint"])
    return Summary(**answer | {"cautions": [Caution(*each) for each in answer["cautions"]]})


def _main() -> int:
    asked = json.load(sys.stdin)
    selection = Selection(**asked["selection"] | {"profiles": tuple(asked["selection"]["profiles"])})
    try:
        print(json.dumps(asdict(summarise(selection, asked["plan"]))))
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
