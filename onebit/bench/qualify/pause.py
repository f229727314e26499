"""Taking running instances out of the way, and putting them back whatever happens."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from onebit.engines.generation import Prompt
from onebit.errors import NotNowError, OnebitError
from onebit.host import instances
from onebit.host.instances import Instance
from onebit.host.machine import memory
from onebit.plan.purposes import AUDIO_PURPOSES
from onebit.plan.values import Plan
from onebit.verify.client import Client
from onebit.verify.private_server import ENDING_SIGNALS
from onebit.verify.probes import sound, vectors
from onebit.verify.suite import Progress

Confirm = Callable[[str], bool]


def require_answer(client: Client, mode: str) -> None:
    """Raises unless the model computes something. /health alone stays 200 when a GPU is gone."""
    if mode == "chat":
        client.ask(Prompt("The capital of France is"), 4)
    elif mode in AUDIO_PURPOSES:
        sound.check_route(client, mode)
    else:
        vectors.compute(client, mode, "A river.")


@contextmanager
def on_ending_signals(handler: Any) -> Iterator[None]:
    with ExitStack() as undo:
        for number in ENDING_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                undo.callback(signal.signal, number, signal.signal(number, handler))
        yield


def _restore(instance: Instance, models: list[dict[str, Any]], progress: Progress) -> None:
    with on_ending_signals(signal.SIG_IGN):
        try:
            instance.post("/onebit/resume")
            with instance.client() as http:
                for model in models:
                    require_answer(Client(http, model["name"]), model["plan"]["mode"])
        except OnebitError as error:
            raise OnebitError(
                f"The server on port {instance.port} did not come back: {error.message}",
                f"See `onebit logs --port {instance.port}`, and start it again.",
            ) from None
        progress(f"The server on port {instance.port} is back, and has answered a request")


def _conflicts(models: list[dict[str, Any]], plan: Plan) -> bool:
    available = memory()[1]
    both_on_gpu = plan.device != "cpu" and any(model["device"] != "cpu" for model in models)
    return both_on_gpu or available is None or plan.memory.total_bytes > available / 2


@contextmanager
def other_servers_paused(plan: Plan, confirm: Confirm, progress: Progress) -> Iterator[list[int]]:
    """Yields the ports that were paused. If this process is killed, they resume by themselves."""
    chosen = []
    for instance in instances.running():
        known = [] if instance.trial else instance.status()["models"]
        models = [model for model in known if model["state"] not in ("unloaded", "failed")]
        if not models:
            continue
        serves = f"onebit on port {instance.port} serves {', '.join(model['name'] for model in models)}"
        if confirm(f"{serves}. Pause it while the engine is checked?"):
            chosen.append((instance, models))
        elif _conflicts(models, plan):
            raise NotNowError(
                f"{serves}, and an engine is never checked beside another big model.",
                "Add --yes to pause it and have it restored afterwards, or stop it first.",
            )
        else:
            progress(f"{serves}, and is left running: there is room for both")
    with on_ending_signals(signal.default_int_handler), ExitStack() as restores:
        for instance, models in chosen:
            progress(f"Pausing the server on port {instance.port}")
            restores.callback(_restore, instance, models, progress)
            instance.post("/onebit/pause", {"pid": os.getpid()})
        yield [instance.port for instance, _ in chosen]
