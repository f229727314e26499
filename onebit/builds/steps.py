"""Running the commands of a build: each is logged in full, has a deadline, and ends when onebit does."""

import os
import re
import select
import shlex
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

import psutil

from onebit.config.secrets import without_credentials
from onebit.errors import EngineError

# Inside a git hook these name the user's own repository, and would turn our commands on it.
_GIT_LOCATION_VARIABLES = (
    "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR", "GIT_NAMESPACE",
)  # fmt: skip
# Most telling first. The first line that matches counts, since later errors follow from it.
_ERROR_PATTERNS = tuple(
    re.compile(pattern)
    for pattern in (
        r"No space left on device|Killed signal|out of memory|memory exhausted|Invalid capability operand",
        r"cannot find ROCm device library",
        r"\S: (fatal )?error\b(?!: ld returned)|undefined reference|ld: cannot find",
        r"^CMake Error",
        r"^(fatal|error|ERROR)\b",
        r"^FAILED: |^ninja: error",
    )
)
_ADVICE = {
    "No space left": "Free some disk space and run the same command, which resumes.",
    "Killed signal|out of memory|memory exhausted": "Memory ran out. Run it again with fewer --jobs.",
    "ROCm device library": "Name the folder that holds ockl.bc in HIP_DEVICE_LIB_PATH, and run it again.",
    "Invalid capability operand": "glslc does not match glslang. From conda-forge, use 'glslang<16.3'.",
}


class Watcher(Protocol):
    def step(self, text: str) -> None: ...
    def progress(self, done: int, total: int) -> None: ...
    def warn(self, text: str) -> None: ...


@dataclass(frozen=True)
class Result:
    status: int | None
    """None when it was stopped for being silent too long."""
    lines: tuple[str, ...]
    log: Path

    @property
    def ok(self) -> bool:
        return self.status == 0

    @property
    def cause(self) -> str:
        if self.status is None:
            return "it made no progress, and was stopped"
        return first_error(self.lines) or f"exit status {self.status}"

    def check(self, doing: str, hint: str = "") -> Self:
        """Raises if the command failed. Advice for a known cause replaces `hint`."""
        if self.ok:
            return self
        advice = next((text for pattern, text in _ADVICE.items() if re.search(pattern, self.cause)), hint)
        raise EngineError(f"{doing} failed: {self.cause}", f"{advice} The full log is {self.log}".strip())


def _environment(changes: Mapping[str, str | None] | None = None) -> dict[str, str]:
    """The environment for a build's commands. A change of None unsets its variable."""
    fixed = {"GIT_TERMINAL_PROMPT": "0", "LANGUAGE": "en"}
    merged = {**os.environ, **dict.fromkeys(_GIT_LOCATION_VARIABLES), **fixed, **(changes or {})}
    return {name: value for name, value in merged.items() if value is not None}


def output_of(*argv: str | Path, env: Mapping[str, str | None] | None = None) -> str | None:
    """What a tool prints, or None if it does not run."""
    try:
        done = subprocess.run(
            argv, env=_environment(env), stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else done.stdout.decode(errors="replace").strip()


def version_in(text: str | None) -> tuple[int, int]:
    found = re.search(r"(\d+)\.(\d+)", text or "")
    return (int(found[1]), int(found[2])) if found else (0, 0)


def first_error(lines: Sequence[str]) -> str:
    for pattern in _ERROR_PATTERNS:
        for index, line in enumerate(lines):
            if pattern.search(line):
                message = [line]
                # CMake's first line says only where; the indented ones below it say what.
                for below in lines[index + 1 : index + 6] if line.startswith("CMake Error") else ():
                    if not below.startswith(" "):
                        break
                    message.append(below)
                return " ".join(" ".join(message).split())[:600]
    return lines[-1].strip()[:600] if lines else ""


def _lines(descriptor: int, idle_timeout: float) -> Iterator[str]:
    pending = b""
    while True:
        if not select.select([descriptor], [], [], idle_timeout)[0]:
            raise TimeoutError
        chunk = os.read(descriptor, 1 << 16)
        *complete, pending = re.split(rb"[\r\n]", pending + (chunk or b"\n"))
        yield from (without_credentials(line.decode(errors="replace")) for line in complete if line.strip())
        if not chunk:
            return


def _stop(process: subprocess.Popen[bytes]) -> None:
    """SIGTERM comes first, so that Ninja and git tidy up and the next run can resume."""
    with suppress(psutil.Error):
        top = psutil.Process(process.pid)
        family = [top, *top.children(recursive=True)]
        for each in family:
            with suppress(psutil.Error):
                each.terminate()
        for each in psutil.wait_procs(family, timeout=3)[1]:
            with suppress(psutil.Error):
                each.kill()


@dataclass(frozen=True)
class Runner:
    log: Path
    watcher: Watcher

    def run(
        self,
        *argv: str | Path,
        cwd: Path | None = None,
        env: Mapping[str, str | None] | None = None,
        idle_timeout: float = 600,
        on_line: Callable[[str], None] | None = None,
    ) -> Result:
        """`idle_timeout` is how many seconds the command may stay silent."""
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("a", buffering=1, encoding="utf-8", errors="replace") as log:
            log.write(without_credentials(f"\n$ {shlex.join(map(str, argv))}\n"))
            try:
                process = subprocess.Popen(
                    argv,
                    cwd=cwd,
                    env=_environment(env),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                )
            except OSError as error:
                return Result(127, (f"cannot run {argv[0]}: {error.strerror}",), self.log)
            lines: list[str] = []
            with process:
                assert process.stdout
                try:
                    for line in _lines(process.stdout.fileno(), idle_timeout):
                        log.write(line + "\n")
                        lines.append(line)
                        if on_line:
                            on_line(line)
                    return Result(process.wait(idle_timeout), tuple(lines), self.log)
                except (TimeoutError, subprocess.TimeoutExpired):
                    return Result(None, tuple(lines), self.log)
                finally:
                    if process.returncode is None:
                        _stop(process)
