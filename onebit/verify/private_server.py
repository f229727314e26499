"""The server that verify, bench, tune and qualify work on: a private `onebit serve`, or one at a URL."""

import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onebit.config import keys
from onebit.config.layers import Layer, Stack, derived
from onebit.config.schema import option_name
from onebit.engines.llama.planning.request import lift
from onebit.errors import OnebitError, UsageError
from onebit.host import instances
from onebit.plan.values import Plan
from onebit.runtime.child import die_with_parent
from onebit.server.background import onebit_command, read_failure, spawn, wait_until_ready, write_handover
from onebit.verify.client import connect
from onebit.verify.target import Target, discover

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STOP_SECONDS = 30
_FACTS_OF_A_SERVER = ("model", "parallel", "ctx_per_slot", "ubatch_size", "device")


@dataclass(frozen=True)
class Trial:
    instance: instances.Instance

    @property
    def url(self) -> str:
        """The gateway, on loopback and without a key."""
        return self.instance.url

    def status(self) -> dict[str, Any]:
        """The model's entry in `onebit status --json`: its plan, engine pid and socket, restarts and more."""
        entry: dict[str, Any] = self.instance.status()["models"][0]
        return entry

    def log(self) -> str:
        """What onebit and the engine have printed."""
        return self.instance.log.read_text(errors="replace")


@contextmanager
def _running(*words: str) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a onebit command, and stops it at the end.

    Signals wait until it has started, because Python drops a KeyboardInterrupt that comes during a fork.
    """
    tie_to_parent = die_with_parent()

    def in_child() -> None:
        tie_to_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, usual)

    with ExitStack() as cleanup:
        usual = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
        try:
            process = spawn(onebit_command(*words), preexec_fn=in_child)
            cleanup.callback(_stop, process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, usual)
        yield process


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


@contextmanager
def trial(stack: Stack) -> Iterator[Trial]:
    """Yields once the setup serves, and raises the error that `serve` gave if it does not."""
    with tempfile.TemporaryDirectory(prefix="onebit-trial-") as scratch:
        handover, failure = Path(scratch, "handover.json"), Path(scratch, "failure.json")
        write_handover(handover, stack)
        with _running("serve", "--handover", str(handover), "--failure-file", str(failure)) as process:
            if not (instance := wait_until_ready(process)):
                raise read_failure(failure) or OnebitError(
                    f"The trial server ended with status {process.returncode}.",
                    "Try the options with `onebit serve`.",
                )
            yield Trial(instance)


@contextmanager
def started(stack: Stack) -> Iterator[tuple[Trial, Target]]:
    """Serves a setup without the self-check: speed does not need it, and verify must see a leak for itself."""
    with trial(stack.over(derived("the check"), self_check=False)) as running, connect(running.url) as http:
        yield running, discover(http)


def with_sizes_fixed(stack: Stack, plan: Plan) -> Stack:
    """Gives the stack with its automatic choices fixed, so that a variant differs only in what is varied."""
    device = {"device": plan.device} if lift(stack).settings.device == "auto" else {}
    return stack.over(
        derived("the first plan"), parallel=plan.limits.slots, ctx_size=plan.limits.ctx_size, **device
    )


def without_draft(stack: Stack, plan: Plan) -> Stack:
    """Gives the same setup, engine and sizes, with no speculation."""
    same = {"engine": plan.engine.name} if plan.engine.name else {"llama_server": str(plan.engine.path)}
    return with_sizes_fixed(stack, plan).over(derived("the control"), spec="none", **same)


def need_chat(mode: str, command: str) -> None:
    if mode != "chat":
        raise UsageError(
            f"onebit {command} measures text generation, and this model is for {mode}.",
            "`onebit verify` can check it.",
        )


@contextmanager
def at_url(url: str, key_file: str | None, typed: Layer, profiles: tuple[str, ...]) -> Iterator[Target]:
    """Reaches a running server. Of the model options it takes only those that state a fact about that server."""
    given = typed.values
    extra = ["--profile"] if profiles else []
    for key in given:
        if key not in _FACTS_OF_A_SERVER:
            extra.append("An argument after --" if key == "args" else option_name(key))
    if extra:
        raise UsageError(
            f"{extra[0]} cannot change a server that is already running.",
            "Leave out --url to start that setup. With --url, MODEL picks a model, and --parallel, "
            "--ctx-per-slot, --ubatch-size and --device say what the server does not.",
        )
    with connect(url, keys.secret_to_send(key_file)) as http:
        found = discover(http, given.get("model"))
        yield replace(
            found,
            slots=given.get("parallel", found.slots),
            ctx_per_slot=given.get("ctx_per_slot", found.ctx_per_slot),
            ubatch_size=given.get("ubatch_size", found.ubatch_size),
            device=found.device if given.get("device", "auto") == "auto" else given["device"],
        )
