"""`onebit plan`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from onebit.cli import output
from onebit.cli.options import AllFlag, Given, with_settings
from onebit.cli.output import JsonFlag
from onebit.config.values import show_bytes

if TYPE_CHECKING:
    from onebit.plan.values import Notice, Plan


def _render(plan: "Plan") -> None:
    memory = plan.memory
    where = ", ".join(each.description for each in plan.accelerators)
    shared = f", from a shared pool of {plan.limits.ctx_size}" if plan.limits.shares_a_pool else ""
    header = f" ({plan.model.architecture}, {plan.model.quant})" if plan.model.tensors else ""
    output.say(f"Model    {plan.name}{header}")
    output.say(f"Device   {plan.device}{f' ({where})' if where else ''}")
    output.say(f"Engine   {plan.engine.name or plan.engine.path} (family {plan.engine.family or 'unknown'})")
    output.say(f"Slots    {plan.limits.slots} x {plan.limits.ctx_per_slot} tokens{shared}")
    if (placement := plan.placement) and placement.gpus:
        split = f" ({' + '.join(map(str, placement.split))} layers)" if placement.gpus > 1 else ""
        forecast = "by the engine's own fit; likely " if placement.by_engine else ""
        output.say(f"Placed   {forecast}{placement.summary}{split}")
        if placement.cost:
            output.say(f"         {placement.cost}")
    output.say(f"Memory   {memory.sums or 'unknown'}")
    if memory.paged:
        output.say(f"         and {show_bytes(memory.paged)} read from disk as needed")
    pools = [str(pool) for pool in memory.pools if pool.needed_bytes or pool.capacity_bytes != 0]
    output.say(f"Pools    {'; '.join(pools)}\n")
    output.table(
        ("Flag or variable", "Value", "From", "Why"),
        ((r.target, "(unset)" if r.value is None else r.value, r.source, r.why) for r in plan.shown_reasons),
    )
    output.say(f"\n{plan.command}")
    _warn(plan.warnings)


def _warn(notices: "Sequence[Notice]") -> None:
    for notice in notices:
        output.warn(f"[{notice.id}] {notice.message}", notice.hint)


@with_settings("model", "server")
def plan(
    given: Given,
    everything: AllFlag = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", hidden=True)] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show what serve would run, and the reason for each flag and variable. Loads and changes nothing."""
    from onebit.manage.preview import preview_plan
    from onebit.server.plan import plan_server
    from onebit.server.plan_warnings import swap_notices, twin_notices

    server = plan_server(given.profiles, everything, given.layer, preview_plan, keyless=True)
    for name, error in server.skipped.items():
        output.warn(f"{name} is left out: {error.message}", error.hint)
    notices = [*twin_notices(server.plans), *swap_notices(server.plans, server.settings.memory_budget)]
    if as_json:
        plans = [each.to_json() for each in server.plans]
        several = {"plans": plans, "warnings": [asdict(each) for each in notices]}
        output.print_json(several if server.on_demand else plans[0])
        return
    for at, each in enumerate(server.plans):
        if at:
            output.say()
        _render(each)
    _warn(notices)
