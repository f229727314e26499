"""Starting a running server again, the way it was started. Its process tells how that was."""

import os
import re
import shlex
import socket
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from onebit.config.secrets import hide_secrets
from onebit.errors import NotNowError, OnebitError, error_for_exit
from onebit.host import instances
from onebit.manage.service import launcher_clicks, owned, systemd
from onebit.server.background import onebit_command, read_failure, wait_for

_SUPERVISORS = ("runsv", "s6-supervise", "supervise-daemon", "supervisord")
_PLAN_SECONDS = 600


def needs_root() -> str:
    return f"That needs root: `sudo {shlex.join(onebit_command('upgrade'))}`."


def _with_option(arguments: list[str], option: str, value: object = None) -> list[str]:
    """Sets an option of onebit's, or with no value takes it out. What follows `--` is the engine's."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    pairs = pairwise(["", *arguments[:end]])
    kept = [word for before, word in pairs if option not in (before, word.partition("=")[0])]
    return [*kept, *([] if value is None else [f"{option}={value}"]), *arguments[end:]]


@dataclass(frozen=True)
class Server:
    instance: instances.Instance
    arguments: list[str]
    """From `serve` on."""
    process: dict[str, Any]
    """Its folder and variables, and its account if that is not ours, as options of Popen."""
    unit: tuple[systemd.Manager, str] | None = None
    keeper: list[str] | None = None
    """The arguments of the launcher's keeper, if a click started it."""
    output: str = os.devnull

    def rehearse(self) -> None:
        """Raises if this onebit refuses its settings, since the old onebit is gone and cannot be started again.

        `serve` plans and reads the keys before it takes its port, so on a taken port it does all that and no more.
        """
        process = {**self.process, "env": self.process["env"] | {"NOTIFY_SOCKET": ""}}
        family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
        with socket.socket(family) as taken:
            if family == socket.AF_INET6:
                taken.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
            taken.bind(("", 0))
            port = taken.getsockname()[1]
            try:
                done = subprocess.run(
                    onebit_command(*_with_option(self.arguments, "--port", port)),
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    errors="replace",
                    timeout=_PLAN_SECONDS,
                    **process,
                )
            except subprocess.TimeoutExpired:
                raise NotNowError(f"Planning took over {_PLAN_SECONDS} s.", "See `onebit doctor`.") from None
        if done.returncode != NotNowError.exit_code or str(port) not in done.stderr:
            cause = " ".join(done.stderr.rpartition("error: ")[2].split())
            raise error_for_exit(done.returncode)(
                f"The server on port {self.instance.port} would not start again: {cause}",
                "Mend that, and run `onebit upgrade` again.",
            )

    def _now_on_its_port(self) -> instances.Instance | None:
        return next((each for each in instances.running() if each.port == self.instance.port), None)

    def _is_ready(self) -> bool:
        """A launcher's profile may have been given another port meanwhile."""
        ours = [
            each for each in instances.running() if self.keeper and each.profiles == self.instance.profiles
        ]
        return any(each and each.is_ready() for each in (self._now_on_its_port(), *ours))

    def restart(self) -> None:
        """Lets its requests finish, and returns once the new one is ready. It also starts one that has ended."""
        if self.unit:
            manager, name = self.unit
            manager.run("restart", name)
            return
        if running := self._now_on_its_port():
            running.stop()
        with tempfile.TemporaryDirectory() as scratch, open(self.output, "ab") as output:
            failure = Path(self.keeper[-1] if self.keeper else f"{scratch}/failure.json")
            if self.keeper:
                command = onebit_command(*self.keeper, module=launcher_clicks.__name__)
            else:
                on_its_port = _with_option(self.arguments, "--port", self.instance.port)
                command = onebit_command(*_with_option(on_its_port, "--failure-file", failure))
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            started = subprocess.Popen(command, start_new_session=True, **streams, **self.process)
            try:
                ready = wait_for(started, self._is_ready)
            except KeyboardInterrupt:
                started.terminate()
                started.wait()
                raise
            if not ready:
                unexplained = OnebitError("It ended before it was ready.", "See `onebit logs`.")
                raise read_failure(failure) or unexplained


def _unit_of(env: dict[str, str]) -> tuple[systemd.Manager, str] | None:
    """onebit's units have a runtime folder of their own name."""
    folder = Path(env.get("RUNTIME_DIRECTORY", ""))
    manager, name = systemd.find_manager(system=folder.parent == Path("/run")), f"{folder.stem}.service"
    return (manager, name) if folder.suffix == ".run" and owned.has_seal(manager.folder / name) else None


def _account(process: psutil.Process) -> dict[str, Any]:
    """Its variables are its user's word, so root runs nothing with them that has more rights than it has."""
    status = Path(f"/proc/{process.pid}/status").read_text(errors="replace")
    groups = [int(each) for each in re.findall(r"^Groups:(.*)", status, re.MULTILINE)[-1].split()]
    return {"user": process.uids().real, "group": process.gids().real, "extra_groups": groups}


def inspect(instance: instances.Instance) -> Server | str:
    """Gives what the user must do, if onebit cannot restart it."""
    try:
        process = psutil.Process(instance.pid)
        words, env, account = process.cmdline(), process.environ(), _account(process)
        arguments, parent = _with_option(words[words.index("serve") :], "--failure-file"), process.parent()
        options: dict[str, Any] = {"env": env, "cwd": process.cwd() if os.path.isdir(process.cwd()) else "/"}
        output = f"/proc/{instance.pid}/fd/2"
        unwatched = os.path.isfile(output) or os.path.samefile(output, os.devnull)
        output = os.readlink(output)
    except (psutil.Error, OSError, ValueError):
        return "Restart it the way you started it."
    if (unit := _unit_of(env)) and unit[0].system:
        return needs_root() if os.geteuid() else Server(instance, arguments, options | account, unit)
    if account["user"] != os.geteuid():
        return f"Run `onebit upgrade` as {process.username()}."
    if unit:
        restart = f"Restart it from a login: `{unit[0].as_typed('restart', unit[1])}`."
        return Server(instance, arguments, options, unit) if unit[0].running else restart
    supervised = str(instance.pid) in ("1", env.get("SYSTEMD_EXEC_PID"))
    with suppress(psutil.Error):
        supervised |= bool(parent and parent.name() in _SUPERVISORS)
        above = parent.cmdline() if parent else []
        if re.fullmatch(r"-P -m onebit\.\S*launcher\S*", " ".join(above[1:4])):
            return Server(instance, arguments, options, keeper=above[4:])
    if unwatched and not supervised:
        return Server(instance, arguments, options, output=output if os.path.exists(output) else os.devnull)
    again = shlex.join(["onebit", *hide_secrets(arguments)])
    return f"It belongs to a terminal or to another program. Stop it there, and start it again: `{again}`."
