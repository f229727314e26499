"""`onebit bench`."""

from pathlib import Path
from typing import Annotated

import typer

from onebit.cli import output, proving
from onebit.cli.options import Given, with_settings
from onebit.cli.output import JsonFlag
from onebit.cli.proving import read, read_list
from onebit.config import kinds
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
    tokens: proving.TokensOption = "128",
    repeats: Annotated[str, typer.Option(metavar="N", help="Batches to time in each lane.")] = "3",
    lanes: Annotated[
        list[str] | None,
        typer.Option(metavar="LANE,...", help="Any of greedy, sampled, mixed. Default: all."),
    ] = None,
    prompts: Annotated[
        list[str] | None, typer.Option(metavar="STATE,...", help="cold, cached or both. Default: both.")
    ] = None,
    workload: proving.WorkloadOption = "prose",
    folder: Annotated[
        str | None,
        typer.Option("--output", metavar="DIR", help="Where to write the HTML, Markdown and JSON."),
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown for a bug report.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Measure prefill, decode, time to first token and total speed, and write a report with plots."""
    from onebit.app import bench as use_case
    from onebit.app.subject import at_url
    from onebit.checks import report

    proving.refuse_stray_key(url, api_key_file)
    if markdown and as_json:
        raise UsageError(
            "--json and --markdown both ask for stdout.", "Give one. Both files are always written."
        )
    request = use_case.Request(
        concurrency=read_list("--concurrency", proving.STREAMS, concurrency),
        depths=read_list("--depth", proving.DEPTH, depth),
        tokens=read("--tokens", proving.TOKENS, tokens),
        repeats=read("--repeats", kinds.count(1, 1000), repeats),
        samplings=read_list("--lanes", proving.SAMPLING, lanes),
        caches=read_list("--prompts", proving.CACHE_STATE, prompts),
        workload=read("--workload", proving.WORKLOAD, workload),
    )
    where = None if folder is None else Path(read("--output", kinds.PATH, folder))
    if where:
        use_case.prepare_folder(where)
    if url is None:
        record = use_case.bench_setup(given.stack(), request, proving.progress)
    else:
        with at_url(url, api_key_file, given.layer, given.profiles) as target:
            record = use_case.bench_running(target, request, proving.progress)

    # The figures are printed even if the disk is full.
    files: dict[str, str] = {}
    try:
        files = use_case.save(record, where)
    except OSError as error:
        output.warn(f"The report could not be written: {error.strerror}.", "Give --output another folder.")
    if as_json:
        output.print_json(record | {"files": files})
    elif markdown:
        output.say(report.markdown(record).rstrip())
    else:
        output.table(*report.table(record))
        output.say(f"\n{report.method(record)}")
        for kind, path in files.items():
            output.say(f"{kind:<8}  {path}")
    proving.show_contamination(record)
    for note in record["notes"]:
        output.warn(note)
