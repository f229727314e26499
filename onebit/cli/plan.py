"""`onebit plan`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from onebit.cli import output
from onebit.cli.options import AllFlag, Given, with_settings
from onebit.cli.output import JsonFlag
from onebit.config.values import show_bytes

if TYPE_CHECKING:
    from onebit.planning.facts import Plan


def _render(plan: "Plan") -> None:
    facts, memory = plan.facts, plan.memory
    where = ", ".join(each.description for each in facts.accelerators)
    shared = f", from a shared pool of {plan.ctx_size}" if plan.kv_unified and plan.slots > 1 else ""
    output.say(f"Model    {plan.name} ({facts.model.architecture}, {facts.model.quant})")
    output.say(f"Device   {plan.device}{f' ({where})' if where else ''}")
    output.say(
        f"Engine   {facts.engine.name or facts.engine.path} (family {facts.engine.family or 'unknown'})"
    )
    output.say(f"Slots    {plan.slots} x {plan.ctx_per_slot} tokens{shared}")
    output.say(f"Memory   {memory.sums}")
    if memory.paged:
        output.say(f"         and {show_bytes(memory.paged)} read from disk as needed")
    output.say(f"Pools    {'; '.join(map(str, memory.pools))}\n")
    output.table(
        ("Flag or variable", "Value", "From", "Why"),
        ((r.target, "(unset)" if r.value is None else r.value, r.source, r.why) for r in plan.reasons),
    )
    output.say(f"\n{plan.command}")
    for notice in plan.warnings:
        output.warn(f"[{notice.id}] {notice.message}", notice.hint)


@with_settings("model", "server")
def plan(
    given: Given,
    everything: AllFlag = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", hidden=True)] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show what serve would run, and the reason for each flag and variable. Loads and changes nothing."""
    from onebit.app.prepare import make_plan
    from onebit.app.serving import plan_server

    server = plan_server(
        given.profiles, everything, given.layer, partial(make_plan, strict=False), keyless=True
    )
    for name, error in server.skipped.items():
        output.warn(f"{name} is left out: {error.message}", error.hint)
    if as_json:
        plans = [each.to_json() for each in server.plans]
        output.print_json({"plans": plans} if server.on_demand else plans[0])
        return
    for at, each in enumerate(server.plans):
        if at:
            output.say()
        _render(each)
