"""`onebit bench`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from onebit.cli import output, proving
from onebit.cli.options import Given, with_settings
from onebit.cli.output import JsonFlag
from onebit.cli.proving import read, read_given, read_list
from onebit.config import types
from onebit.errors import UsageError


@with_settings("model")
def bench(
    given: Given,
    url: proving.UrlOption = None,
    api_key_file: proving.KeyFileOption = None,
    concurrency: Annotated[
        list[str] | None, typer.Option(metavar="N,...", help="Streams at once. Default: 1, and the slots.")
    ] = None,
    depth: Annotated[
        list[str] | None, typer.Option(metavar="N,...", help="Prompt lengths in tokens. Default: 256,1k.")
    ] = None,
    tokens: proving.TokensOption = None,
    repeats: Annotated[
        str | None, typer.Option(metavar="N", help="Times to measure each row. Default: 3; for agents, 1.")
    ] = None,
    lanes: Annotated[
        list[str] | None,
        typer.Option(metavar="LANE,...", help="Any of greedy, sampled, mixed. Default: all."),
    ] = None,
    prompts: Annotated[
        list[str] | None, typer.Option(metavar="STATE,...", help="cold, cached or both. Default: both.")
    ] = None,
    workload: proving.WorkloadOption = "prose",
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SHAPE,...",
            help="Any of in-turn, at-once, among-helpers (one long conversation). Default: all.",
            rich_help_panel=proving.AGENTS_PANEL,
        ),
    ] = None,
    agents: proving.AgentsOption = None,
    unit: proving.UnitOption = None,
    turns: proving.TurnsOption = None,
    helpers: proving.HelpersOption = None,
    titles: proving.TitlesOption = None,
    folder: Annotated[
        str | None,
        typer.Option("--output", metavar="DIR", help="Where to write the HTML, Markdown and JSON."),
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown for a bug report.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure speed, alone or with agents and a chat sharing the model, and write a report with plots."""
    from onebit.bench.agents import SHARED, AgentOptions
    from onebit.bench.lanes import LaneOptions
    from onebit.bench.report_files import prepare_folder
    from onebit.bench.run import bench_running, bench_setup
    from onebit.verify.private_server import at_url

    proving.refuse_stray_key(url, api_key_file)
    if markdown and as_json:
        raise UsageError(
            "--json and --markdown both ask for stdout.", "Give one. Both files are always written."
        )
    counts = {"agents": agents, "unit": unit, "turns": turns, "helpers": helpers}
    workload = proving.read_workload(
        workload,
        for_streams={"concurrency": concurrency, "depth": depth, "lanes": lanes, "prompts": prompts},
        for_agents={"shapes": shapes, "titles": titles, **counts},
    )
    common = read_given(tokens=tokens, repeats=repeats)
    options: AgentOptions | LaneOptions
    if workload in proving.OF_AGENTS:
        usual = SHARED if workload == "shared" else AgentOptions()
        options = replace(
            usual,
            shapes=read_list("--shapes", proving.SHAPE, shapes) or usual.shapes,
            titles=titles,
            **read_given(**counts),
            **common,
        )
    else:
        options = LaneOptions(
            concurrency=read_list("--concurrency", proving.STREAMS, concurrency),
            depths=read_list("--depth", proving.DEPTH, depth),
            samplings=read_list("--lanes", proving.SAMPLING, lanes),
            caches=read_list("--prompts", proving.CACHE_STATE, prompts),
            workload=workload,
            **common,
        )
    where = None if folder is None else Path(read("--output", types.PATH, folder))
    if where:
        prepare_folder(where)
    if url is None:
        report = bench_setup(given.stack(), options, proving.progress)
    else:
        with at_url(url, api_key_file, given.layer, given.profiles) as target:
            report = bench_running(target, options, proving.progress)
    _save_and_show(report, where, as_json=as_json, as_markdown=markdown)


def _save_and_show(report: dict[str, Any], where: Path | None, *, as_json: bool, as_markdown: bool) -> None:
    """The figures are printed even if the disk is full."""
    from onebit.bench.report import sheet_of
    from onebit.bench.report_files import markdown, save

    files: dict[str, str] = {}
    try:
        files = save(report, where)
    except OSError as error:
        output.warn(f"The report could not be written: {error.strerror}.", "Give --output another folder.")
    sheet = sheet_of(report)
    if as_json:
        output.print_json(report | {"files": files})
    elif as_markdown:
        output.say(markdown(report).rstrip())
    else:
        output.table(sheet.headings, sheet.rows)
        output.say(f"\n{sheet.method}")
        for kind, path in files.items():
            output.say(f"{kind:<8}  {path}")
    proving.show_contamination(report)
    for note in report["notes"]:
        output.warn(note)
