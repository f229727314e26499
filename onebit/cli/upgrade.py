"""`onebit upgrade`."""

from typing import Annotated

import typer

from onebit.cli import output, progress
from onebit.config import folders
from onebit.config.files import locked
from onebit.errors import NotNowError


def upgrade(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the steps, and change nothing.")] = False,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Pause running servers without asking, to verify an engine.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Also rewrite units and launchers that you edited.")
    ] = False,
    as_json: output.JsonFlag = False,
) -> None:
    """Bring engines, units, launchers and running servers up to this onebit. Exits 1 if some are left to you."""
    from onebit.manage.upgrade.steps import Upgrade

    busy = NotNowError("Another upgrade is running.", "Wait for it to finish.")
    with progress.resumable() as display:
        work = Upgrade(force, lambda question: output.confirm(question, yes), display)
        if work.steps and not dry_run:
            with locked(folders.state_dir() / "upgrade.lock", busy):
                work.run()
    steps = [text for text, _ in work.steps]
    if as_json:
        output.print_json({"steps": steps, "left": work.left})
    elif dry_run and steps:
        output.say("\n".join(f"{number}. {step}" for number, step in enumerate(steps, 1)))
    elif not work.left:
        output.say("Upgraded." if steps else "Everything is up to date.")
    for each in work.left:
        output.warn(each)
    if work.left and not dry_run:
        raise typer.Exit(1)
