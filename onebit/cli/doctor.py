"""`onebit doctor`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from onebit.cli import output
from onebit.cli.output import JsonFlag


def doctor(
    snapshot: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Also save what ONEBIT_SYSROOT reads, for a bug report."),
    ] = None,
    port: Annotated[
        int | None, typer.Option("--port", "-p", min=1, max=65535, help="The port to check.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check toolchains, engines, permissions, memory limits and the environment. Exits 1 if a check fails."""
    from onebit.manage.doctor import examine, save_snapshot

    if snapshot:
        save_snapshot(snapshot.expanduser())
        output.note(f"Saved. Plan for it with ONEBIT_SYSROOT={snapshot}.")
    findings = examine(port)
    passed = all(each.result != "fail" for each in findings)
    if as_json:
        output.print_json({"passed": passed, "checks": [asdict(each) for each in findings]})
    else:
        rows = (
            (each.result, each.name, each.detail + (f"\nFix: {each.fix}" if each.fix else ""))
            for each in findings
        )
        output.table(("Result", "Check", "Finding"), rows)
    raise typer.Exit(0 if passed else 1)
