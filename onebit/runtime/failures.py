"""Why an engine failed, told from its output."""

import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from onebit.errors import EngineError, NotNowError, OnebitError

_DOCTOR = "Run `onebit doctor`."
_SMALLER = "Close other users of the GPU, or lower the context, --parallel or --ubatch-size."
# Cause, what shows it, whether a retry may mend it, what to say, and the hint. Earlier rows win.
_SIGNS = (
    ("device-lost", r"device lost on|ErrorDeviceLost|DeviceLostError|Not enough memory for command submission", True,
     "The GPU was lost", "See `dmesg`. If it recurs, lower --ubatch-size or the context."),
    ("gpu-fault", r"Memory access fault by GPU|HSA_STATUS_ERROR_(MEMORY_FAULT|EXCEPTION)|AMDGPU hardware exception",
     True, "The GPU faulted", "See `dmesg`. If it recurs, try --device vulkan."),
    ("out-of-memory", r"ErrorOutOf(Device|Host)Memory|out of memory|failed to allocate \w+ buffer|std::bad_alloc", True,
     "The engine ran out of memory", _SMALLER),
    ("engine-too-old", r"unknown model architecture|error: invalid argument|wrong number of tensors", False,
     "The engine does not know this model or flag", "Use a newer engine: see `onebit engine list` and `onebit build`."),
    ("wrong-gfx", r"no kernel image is available", False,
     "The engine was built for another GPU", "Build it again with `onebit build --gfx TARGET`."),
    ("rpc-version", r"RPC server version mismatch", False,
     "A worker speaks another RPC protocol", "Build the worker's engine from the same pin."),
    ("worker-lost", r"Remote RPC server crashed|Failed to connect to \S+:\d+", True,
     "A worker was lost", "Start `onebit worker` there again."),
    ("no-gpu", r"no ROCm-capable device|ggml_vulkan: No devices found|no usable GPU found|invalid device: ", True,
     "The engine found no GPU", _DOCTOR),
    ("bad-argument", r"error while handling (argument|environment)", False,
     "The engine rejected an argument", "See `onebit plan` for where it comes from."),
    ("missing-library", r"error while loading shared libraries", False,
     "The engine lacks a library", "Build it again with `onebit build`."),
    ("port-taken", r"Failed to create server socket", True, "The port is taken", "Pick another with --port."),
)  # fmt: skip
_GPU_CAUSES = ("device-lost", "gpu-fault", "no-gpu")
_TELLING = (
    r"GGML_ASSERT|GGML_ABORT|[Aa]ssertion|terminate called|what\(\):",
    r"error loading model",
    r"^(?!.*exiting due to).*(?i:error|failed)",
)


@dataclass(frozen=True)
class Failure:
    cause: str
    message: str
    hint: str = ""
    line: str | None = None
    may_pass: bool = True

    def at_restart(self) -> "Failure":
        """A launch that has served can work, so a failure with no known cause is worth another try."""
        return replace(self, may_pass=True) if self.cause in ("load-failed", "warm-up-failed") else self

    @property
    def text(self) -> str:
        return f"{self.message} ({self.cause}){f': {self.line}' if self.line else '.'}"

    def as_error(self, log: Path) -> OnebitError:
        return (NotNowError if self.may_pass else EngineError)(
            self.text, f"{self.hint} The log is {log}.".strip()
        )


class EngineFaultError(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.text)
        self.failure = failure


def _last_match(pattern: str, lines: list[str]) -> str | None:
    return next((line.strip()[:400] for line in reversed(lines) if re.search(pattern, line)), None)


def recognise(lines: Iterable[str], on_gpu: bool = True) -> Failure | None:
    """A GPU build that runs on the CPU says that it finds no GPU, and that is no fault."""
    lines = list(lines)
    for cause, pattern, may_pass, message, hint in _SIGNS:
        if (on_gpu or cause != "no-gpu") and (line := _last_match(pattern, lines)):
            return Failure(cause, message, hint, line, may_pass)
    return None


def worker_lost(endpoints: list[str]) -> Failure:
    return Failure(
        "worker-lost", f"Worker {' and '.join(endpoints)} is gone", "Start `onebit worker` there again."
    )


def needs_gpu_to_drain(failure: Failure) -> bool:
    return failure.cause in _GPU_CAUSES


def from_exit(status: int, lines: Iterable[str], served: bool, on_gpu: bool) -> Failure:
    lines = list(lines)
    if status == -signal.SIGKILL:
        hint = "If you did not kill it, the kernel may have, for want of memory: see `dmesg`, and --memory-floor."
        return Failure("killed", "The engine was killed by SIGKILL", hint)
    if known := recognise(lines, on_gpu):
        return known
    telling = _TELLING[:1] if served else _TELLING
    line = next(filter(None, (_last_match(each, lines) for each in telling)), None)
    how = (
        f"was ended by signal {-status} ({signal.strsignal(-status)})"
        if status < 0
        else f"exited with status {status}"
    )
    if served:
        return Failure("crash", f"The engine {how}", "If it recurs, try `onebit verify`.", line)
    line = line or (lines[-1][:400] if lines else None)
    return Failure("load-failed", f"The engine {how} while loading", _DOCTOR, line, may_pass=False)
