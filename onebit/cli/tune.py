"""`onebit tune`."""

import shlex
from typing import Annotated, Any

import typer

from onebit.cli import output, proving
from onebit.cli.options import Given, with_settings
from onebit.cli.output import JsonFlag
from onebit.cli.proving import read, read_given, read_list
from onebit.config import types
from onebit.errors import UsageError


def _show(outcome: dict[str, Any], name: str | None) -> None:
    rows = []
    for each in outcome["tried"]:
        speed = each["tokens_per_second"]
        rows.append([each["options"], speed and f"{speed:.1f}", each["result"], each["detail"]])
    output.table(["Options", "tok/s", "Result", "Detail"], rows)
    output.say()
    for note in outcome["notes"]:
        output.say(note)
    if not (winner := outcome["winner"]):
        output.say("Nothing better found. No profile was saved.")
        return
    output.say(
        f"{winner['options']} makes {winner['tokens_per_second']:.1f} tok/s, "
        f"{winner['speedup']:.2f}x the starting point."
    )
    for each in winner["unverified"]:
        output.say(f"Not verified: {each}")
    if name:
        output.say(f"Saved as {outcome['profile']}. Use it with: onebit serve --profile {shlex.quote(name)}")
    else:
        output.say("Nothing was saved: add those options to serve, or tune with --save NAME.")


@with_settings("model")
def tune(
    given: Given,
    save: Annotated[str | None, typer.Option(metavar="NAME", help="Save the winner as this profile.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a profile of that name.")] = False,
    budget: Annotated[
        str, typer.Option(metavar="SECONDS", help="Time to spend, such as 90s or 10m.")
    ] = "10m",
    concurrency: Annotated[
        str | None, typer.Option(metavar="N", help="Clients at once to tune for. Default: 1.")
    ] = None,
    depth: Annotated[
        str | None, typer.Option(metavar="N", help="Prompt length in tokens to tune for. Default: 256.")
    ] = None,
    tokens: proving.TokensOption = None,
    lane: Annotated[
        str | None, typer.Option("--lane", metavar="LANE", help="greedy, sampled or mixed. Default: greedy.")
    ] = None,
    prompts: Annotated[
        str | None, typer.Option(metavar="STATE", help="cold, or cached as in a long chat. Default: cold.")
    ] = None,
    workload: proving.WorkloadOption = "prose",
    shape: Annotated[
        str | None,
        typer.Option(
            "--shape",
            metavar="SHAPE",
            help="in-turn, at-once or among-helpers. Default: at-once.",
            rich_help_panel=proving.AGENTS_PANEL,
        ),
    ] = None,
    agents: proving.AgentsOption = None,
    unit: proving.UnitOption = None,
    turns: proving.TurnsOption = None,
    helpers: proving.HelpersOption = None,
    titles: proving.TitlesOption = None,
    search: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KNOB,...",
            help="Search only these of slots, speculation, device, placement, kv, flash-attn, batch, threads.",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Search for faster settings, prove the winner correct and faster, and save it as a profile."""
    from onebit.bench.agents import AgentOptions
    from onebit.bench.tune.rig import TuneRig
    from onebit.bench.tune.search import TuneOptions, search_and_prove
    from onebit.bench.tune.space import KNOBS, starting_point
    from onebit.verify.timing import Lane

    if force and save is None:
        raise UsageError("--force only applies to --save.", "Add --save NAME.")
    counts = {"agents": agents, "unit": unit, "turns": turns, "helpers": helpers}
    workload = proving.read_workload(
        workload,
        for_streams={"concurrency": concurrency, "depth": depth, "lane": lane, "prompts": prompts},
        for_agents={"shape": shape, "titles": titles, **counts},
    )
    if workload == "shared":
        raise UsageError("tune has no one figure to raise on the shared workload.", "Use --workload agents.")
    work: Lane | AgentOptions
    if workload == "agents":
        shapes = (read("--shape", proving.SHAPE, "at-once" if shape is None else shape),)
        work = AgentOptions(shapes, titles=titles, **read_given(tokens=tokens, **counts))
    else:
        work = Lane(
            sampling=read("--lane", proving.SAMPLING, Lane.sampling if lane is None else lane),
            cache=read("--prompts", proving.CACHE_STATE, Lane.cache if prompts is None else prompts),
            workload=workload,
            **read_given(concurrency=concurrency, depth=depth, tokens=tokens),
        )
    seconds = read("--budget", types.POSITIVE_SECONDS, budget)
    options = TuneOptions(work, seconds, read_list("--search", types.choice(*KNOBS), search), save, force)
    profile = given.profiles[0] if given.stack().profile else None
    outcome = search_and_prove(
        starting_point(profile, given.layer, save), options, proving.progress, TuneRig()
    )
    if as_json:
        output.print_json(outcome)
    else:
        _show(outcome, save)
    proving.show_contamination(outcome)
