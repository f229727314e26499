"""`onebit tune`."""

import shlex
from typing import Annotated, Any

import typer

from onebit.cli import output, proving
from onebit.cli.options import Given, with_settings
from onebit.cli.output import JsonFlag
from onebit.cli.proving import read, read_list
from onebit.config import kinds
from onebit.errors import UsageError


def _show(outcome: dict[str, Any], name: str | None) -> None:
    output.table(
        ["Options", "tok/s", "Result", "Detail"],
        [
            [
                each["options"],
                each["tokens_per_second"] and f"{each['tokens_per_second']:.1f}",
                each["result"],
                each["detail"],
            ]
            for each in outcome["tried"]
        ],
    )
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
    concurrency: Annotated[str, typer.Option(metavar="N", help="Clients at once to tune for.")] = "1",
    depth: Annotated[str, typer.Option(metavar="N", help="Prompt length in tokens to tune for.")] = "256",
    tokens: proving.TokensOption = "128",
    lane: Annotated[str, typer.Option("--lane", metavar="LANE", help="greedy, sampled or mixed.")] = "greedy",
    prompts: Annotated[
        str, typer.Option(metavar="STATE", help="cold, or cached as in a long chat.")
    ] = "cold",
    workload: proving.WorkloadOption = "prose",
    search: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KNOB,...",
            help="Search only these of slots, speculation, device, kv, flash-attn, batch, threads.",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Search for faster settings, prove the winner correct and faster, and save it as a profile."""
    from onebit.app import tune as use_case
    from onebit.app.tune_space import KNOBS, starting_point
    from onebit.checks.measure import Lane

    if force and save is None:
        raise UsageError("--force only applies to --save.", "Add --save NAME.")
    work = Lane(
        concurrency=read("--concurrency", proving.STREAMS, concurrency),
        depth=read("--depth", proving.DEPTH, depth),
        tokens=read("--tokens", proving.TOKENS, tokens),
        sampling=read("--lane", proving.SAMPLING, lane),
        cache=read("--prompts", proving.CACHE_STATE, prompts),
        workload=read("--workload", proving.WORKLOAD, workload),
    )
    seconds = read("--budget", kinds.POSITIVE_SECONDS, budget)
    request = use_case.Request(
        work, seconds, read_list("--search", kinds.choice(*KNOBS), search), save, force
    )
    profile = given.profiles[0] if given.stack().profile else None
    outcome = use_case.tune(starting_point(profile, given.layer, save), request, proving.progress)
    if as_json:
        output.print_json(outcome)
    else:
        _show(outcome, save)
    proving.show_contamination(outcome)
