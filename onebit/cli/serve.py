"""`onebit serve` and `onebit worker`."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onebit.cli import output
from onebit.cli.options import AllFlag, Given, YesFlag, with_settings

if TYPE_CHECKING:
    from onebit.config.layers import Stack
    from onebit.plan.values import Plan, Planner
    from onebit.server.plan import ServerPlan

_WORKER_SETTINGS = (
    "device gpu threads engine llama_server env unset_env ignore_rule stall_timeout max_restarts "
    "host port allow_unauthenticated"
).split()


def plan_or_fetch(stack: "Stack", yes: bool) -> "Plan":
    """Offers to build and download what is missing."""
    from onebit.engines.llama.devices import NotBuiltError
    from onebit.engines.llama.gather import device_to_build
    from onebit.engines.llama.planning.request import lift
    from onebit.engines.registry import make_plan
    from onebit.models.chosen import absent_models
    from onebit.models.library import NotDownloadedError

    try:
        return make_plan(stack)
    except (NotBuiltError, NotDownloadedError) as error:
        if not (yes or output.is_interactive()):
            error.hint += " With --yes, this command gets what is missing."
            raise
        from onebit.cli.fetching import fetch

        output.note(error.message)
        device = error.device if isinstance(error, NotBuiltError) else device_to_build(stack)
        if not fetch(stack, device, absent_models(lift(stack).settings), yes):
            raise
    return make_plan(stack)


def _announcement(url: str, server: "ServerPlan") -> str:
    from onebit.config.keys import owners_secret

    plan = next((each for each in server.plans if each.mode == "chat"), server.plans[0])
    examples: dict[str, tuple[str, dict[str, object]]] = {
        "chat": ("chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}),
        "embedding": ("embeddings", {"input": "Hello"}),
        "reranking": ("rerank", {"query": "Hello", "documents": ["Hi", "Bye"]}),
        "speech": ("audio/speech -o hello.wav", {"input": "Hello"}),
        "transcription": ("audio/transcriptions", {}),
    }
    route, body = examples[plan.mode]
    named = {"model": plan.name} if server.on_demand else {}
    secret = "$ONEBIT_API_KEY" if owners_secret() else "YOUR_KEY"
    key = f' -H "Authorization: Bearer {secret}"' if server.asks_for_keys else ""
    what = (
        ", ".join(each.name for each in server.plans)
        if server.on_demand
        else f"{plan.name} on {plan.device}, {plan.limits.slots} x {plan.limits.ctx_per_slot} tokens,"
    )
    data = f"-H 'Content-Type: application/json' -d {shlex.quote(json.dumps(named | body))}"
    return (
        f"\nServing {what} at {url}\nDashboard: {url}/onebit/\nTry it:\n"
        f"  curl {url}/v1/{route}{key} {data if body else '-F file=@hello.wav'}\n"
    )


@with_settings("model", "server")
def serve(
    given: Given,
    everything: AllFlag = False,
    yes: YesFlag = False,
    handover: Annotated[Path | None, typer.Option(hidden=True)] = None,
    failure_file: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Serve a model, or several, behind one port. What follows `--` goes to llama-server."""
    from onebit.engines.registry import make_plan
    from onebit.server import start
    from onebit.server.background import failure_written_to, read_handover
    from onebit.server.plan import plan_one, plan_server

    def plan_with(planner: "Planner") -> "ServerPlan":
        if handover:
            return plan_one(read_handover(handover))
        return plan_server(given.profiles, everything, given.layer, planner)

    with failure_written_to(failure_file):
        start.serve(
            lambda: plan_with(lambda stack: plan_or_fetch(stack, yes)),
            lambda: plan_with(make_plan),
            lambda text: output.note(f"Waiting: {text}"),
            _announcement,
            trial=bool(handover),
        )


@with_settings(only=tuple(_WORKER_SETTINGS), defaults={"port": 50052})
def worker(given: Given) -> None:
    """Lend this machine's device to another's `serve --rpc`. RPC has no authentication: use a tunnel."""
    from onebit.server.worker import run_worker

    run_worker(given.stack())
