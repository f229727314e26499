"""`onebit import`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onebit.cli import output
from onebit.errors import UsageError

if TYPE_CHECKING:
    from onebit.manage.importers.importing import ImportOutcome, Report


def _result(model: "ImportOutcome", dry_run: bool) -> str:
    if model.result != "moved":
        return model.result
    return ("would move" if dry_run else "moved") + ("" if model.can_serve else ", not ready")


def _render_changes(report: "Report") -> None:
    """A change that many models share is shown once."""
    models_of: dict[tuple[str, str], list[str]] = {(each.what, each.why): [] for each in report.changes}
    for model in report.models:
        for change in model.changes:
            models_of.setdefault((change.what, change.why), []).append(model.name)
    if models_of:
        output.say()
        output.table(
            ("Changed", "In", "Why"),
            (
                (what, f"{len(models)} models" if len(models) > 3 else ", ".join(models) or "all", why)
                for (what, why), models in models_of.items()
            ),
        )


def _render(report: "Report", dry_run: bool) -> None:
    rows = ((each.name, _result(each, dry_run), each.profile, each.detail) for each in report.models)
    output.table(("Model", "Result", "Profile", "Plan, or what is in the way"), rows)
    _render_changes(report)
    if commands := dict.fromkeys(command for model in report.models for command in model.commands):
        output.say("\n  ".join(["\nFor those that did not move or are not ready, run:", *commands]))
    if dry_run:
        output.say("\nNothing was written, because of --dry-run.")
    if report.command:
        output.say(f"\n{'After an import, serve' if dry_run else 'Serve'} them with:\n  {report.command}")


def import_(
    file: Annotated[
        Path | None,
        typer.Argument(
            metavar="[FILE]", help="A llama-swap file, a router preset, a launch script or a unit."
        ),
    ] = None,
    pid: Annotated[
        int | None,
        typer.Option("--pid", metavar="PID", min=1, help="A running llama-server, in place of FILE."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would happen, and write nothing.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace profiles of the same names.")] = False,
    as_json: output.JsonFlag = False,
) -> None:
    """Turn another tool's models into profiles. Runs nothing that the file names, and copies no key."""
    from onebit.manage.importers.importing import import_from

    source = file or pid
    if not source or (file and pid):
        raise UsageError("Give either a FILE or --pid.", "`pgrep llama-server` lists the servers that run.")
    report = import_from(source, dry_run, force)
    if as_json:
        output.print_json(asdict(report))
    else:
        _render(report, dry_run)
    if not report.command:
        output.note("No model became a profile.")
        raise typer.Exit(UsageError.exit_code)
