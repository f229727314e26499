"""`onebit serve`."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onebit.cli import output
from onebit.cli.options import AllFlag, Given, YesFlag, with_settings

if TYPE_CHECKING:
    from onebit.app.serving import Server
    from onebit.config.layers import Stack
    from onebit.planning.facts import Plan


def plan_or_fetch(stack: "Stack", yes: bool) -> "Plan":
    """Offers to build or download what is missing, once each."""
    from onebit.app.placement import NotBuiltError
    from onebit.app.prepare import make_plan
    from onebit.models.library import NotDownloadedError

    offered: set[str] = set()
    while True:
        try:
            return make_plan(stack)
        except (NotBuiltError, NotDownloadedError) as error:
            what = (
                f"Build it for {error.device}"
                if isinstance(error, NotBuiltError)
                else f"Download {error.reference}"
            )
            if what in offered or not output.confirm(f"{error.message} {what} now?", yes):
                raise
            offered.add(what)
            if isinstance(error, NotBuiltError):
                from onebit.cli.build import build_with_progress

                build_with_progress(error.device)
            else:
                from onebit.cli.pull import pull_with_progress

                pull_with_progress(error.reference)


def _announcement(url: str, server: "Server") -> str:
    plan = next((each for each in server.plans if each.mode == "chat"), server.plans[0])
    examples: dict[str, tuple[str, dict[str, object]]] = {
        "chat": ("chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}),
        "embedding": ("embeddings", {"input": "Hello"}),
        "reranking": ("rerank", {"query": "Hello", "documents": ["Hi", "Bye"]}),
    }
    route, body = examples[plan.mode]
    named = {"model": plan.name} if server.on_demand else {}
    key = ' -H "Authorization: Bearer $ONEBIT_API_KEY"' if server.keys else ""
    what = (
        ", ".join(each.name for each in server.plans)
        if server.on_demand
        else f"{plan.name} on {plan.device}, {plan.slots} x {plan.ctx_per_slot} tokens,"
    )
    return (
        f"\nServing {what} at {url}\nDashboard: {url}/onebit/\nTry it:\n"
        f"  curl {url}/v1/{route}{key} -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(named | body))}\n"
    )


@with_settings("model", "server")
def serve(
    given: Given,
    everything: AllFlag = False,
    yes: YesFlag = False,
    handover: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Serve a model, or several, behind one port. What follows `--` goes to llama-server."""
    from onebit.app import serve as use_case
    from onebit.app.handover import read_handover
    from onebit.app.prepare import make_plan
    from onebit.app.serving import plan_one, plan_server

    def plan(offer: bool) -> "Server":
        if handover:
            return plan_one(read_handover(handover), keyless=True)
        planner = (lambda stack: plan_or_fetch(stack, yes)) if offer else make_plan
        return plan_server(given.profiles, everything, given.layer, planner)

    use_case.serve(
        lambda: plan(True),
        lambda: plan(False),
        lambda text: output.note(f"Waiting: {text}"),
        _announcement,
        bool(handover),
    )
