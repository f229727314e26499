"""`onebit qualify`."""

import math
from typing import Annotated, Any

import typer

from onebit.cli import completion, output, proving
from onebit.cli.options import Given, with_settings
from onebit.cli.output import JsonFlag
from onebit.cli.proving import read, read_given, read_list
from onebit.config import types


def _percent(text: str) -> float:
    try:
        value = float(text.strip().removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value <= 10000:
        raise ValueError("a percentage, such as 5 or 2.5%")
    return value


def _row(lane: dict[str, Any]) -> list[str]:
    speeds = (f"{lane['baseline']:.1f}", f"{lane['candidate']:.1f}")
    repeats = " ".join(f"{gain:+.1f}%" for gain in lane["gains_percent"])
    return [lane["lane"], *speeds, f"{lane['gain_percent']:+.1f}%", repeats]


def _show(outcome: dict[str, Any]) -> None:
    baseline, candidate = outcome["baseline"], outcome["candidate"]
    if candidate["checks"]:
        proving.show_checks(candidate["checks"])
        output.say()
    if outcome["lanes"]:
        speeds = (f"{baseline['engine']['name'] or 'baseline'} tok/s", f"{candidate['engine']['name']} tok/s")
        output.table(["Lane", *speeds, "Gain", "Each repeat"], [_row(lane) for lane in outcome["lanes"]])
        output.say()
    output.say(f"{outcome['verdict']}: {outcome['reason']}")
    if outcome["promoted"]:
        output.say(
            f"{candidate['engine']['name']} is now current. A running server takes it up at `onebit reload`; "
            "`onebit engine rollback` undoes the switch."
        )
    output.say(f"Record: {outcome['report']}")


@with_settings("model")
def qualify(
    given: Given,
    candidate: Annotated[
        str,
        typer.Argument(
            metavar="CANDIDATE",
            help="An engine from `onebit engine list`.",
            autocompletion=completion.for_setting("engine"),
        ),
    ],
    min_gain: Annotated[str, typer.Option(metavar="PERCENT", help="The gain that counts as better.")] = "5",
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LANE,...",
            help="Lanes in which a gain counts: prefill, prefill-deep, decode, decode-deep, concurrent, "
            "gaps, first-token-shared, slowest-token-shared, prefill-shared. Default: all.",
        ),
    ] = None,
    depth: Annotated[
        str | None,
        typer.Option(metavar="N", help="Prompt length of the deep lanes. Default: 2k, if it fits."),
    ] = None,
    tokens: Annotated[str, typer.Option(metavar="N", help="Tokens that each stream generates.")] = "128",
    repeats: Annotated[
        str, typer.Option(metavar="N", help="Starts of each engine to time; at least 2.")
    ] = "3",
    promote: Annotated[bool, typer.Option("--promote", help="Make it current if it is better.")] = False,
    allow_equal: Annotated[bool, typer.Option("--allow-equal", help="Promote on no-gain too.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Pause running servers without asking.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Judge an engine against the current one: does it load, is it correct, is it faster?"""
    from onebit.bench.qualify import gates
    from onebit.bench.qualify.rig import QualifyRig
    from onebit.bench.verdict import LANES, SpeedRule

    options = gates.QualifyOptions(
        candidate,
        SpeedRule(
            read("--min-gain", types.scalar("PERCENT", _percent), min_gain),
            read_list("--target", types.choice(*LANES), target) or LANES,
        ),
        repeats=read("--repeats", types.count(2, 100), repeats),
        **read_given(tokens=tokens, depth=depth),
        promote=promote,
        allow_equal=allow_equal,
    )
    outcome = gates.qualify(
        given.stack(), options, lambda question: output.confirm(question, yes), proving.progress, QualifyRig()
    )
    if as_json:
        output.print_json(outcome)
    else:
        _show(outcome)
    proving.show_contamination(outcome)
    if outcome["verdict"] not in ("better", "no-gain"):
        raise typer.Exit(1)
