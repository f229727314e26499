"""`onebit disk`."""

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from onebit.cli import output
from onebit.cli.output import JsonFlag
from onebit.config.values import show_bytes
from onebit.errors import UsageError

if TYPE_CHECKING:
    from onebit.manage.disk import Item

app = typer.Typer()

_HOW_TO_FREE = {
    "engine": "unused: `onebit disk prune`",
    "build": "left over: `onebit disk prune`",
    "source": "`onebit disk prune --sources`",
    "download": "unfinished: `onebit pull` resumes it",
    "kept cache": "`onebit disk prune --caches`",
}


def _note(item: "Item") -> str:
    if item.kind == "model" and not item.ours:
        return "Ollama's, and not in the total"
    return "; ".join(item.needed_for) or _HOW_TO_FREE.get(item.kind, "")


@app.callback(invoke_without_command=True)
def show(context: typer.Context, as_json: JsonFlag = False) -> None:
    """Show the disk that engines, sources, models and kept caches take."""
    if context.invoked_subcommand:
        return
    from onebit.manage.disk import survey

    items = survey()
    by_kind: Counter[str] = Counter()
    for item in items:
        by_kind[item.kind] += item.size_bytes if item.ours else 0
    if as_json:
        listed = [asdict(each) for each in items]
        output.print_json({"items": listed, "bytes_by_kind": by_kind, "total_bytes": by_kind.total()})
        return
    if not items:
        output.say("onebit keeps nothing on this disk yet.")
        return
    rows = ((each.kind, each.name, show_bytes(each.size_bytes), _note(each)) for each in items)
    output.table(("Kind", "Name", "Size", "Note"), rows)
    output.say(f"{show_bytes(by_kind.total())} in all. `onebit models remove NAME` deletes a model.")


@app.command()
def prune(
    sources: Annotated[bool, typer.Option("--sources", help="Downloaded sources too.")] = False,
    caches: Annotated[bool, typer.Option("--caches", help="Kept conversations too.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would go, and delete nothing.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Delete the engines that are not current, running, the next rollback or named in a profile. Asks first."""
    from onebit.manage import disk

    items = disk.prunable(sources, caches)
    for item in items:
        output.note(f"  {item.kind} {item.name} ({show_bytes(item.size_bytes)})")
    if items and not dry_run:
        size = show_bytes(sum(each.size_bytes for each in items))
        if not output.confirm(f"Delete these and free {size}?", yes, default=False):
            raise UsageError("Nothing has been deleted.", "To delete without being asked, add --yes.")
        items = disk.prune(items)
    freed = sum(each.size_bytes for each in items)
    if as_json:
        output.print_json(
            {"dry_run": dry_run, "items": [asdict(each) for each in items], "freed_bytes": freed}
        )
    elif items:
        output.say(f"{'That would free' if dry_run else 'Freed'} {show_bytes(freed)}.")
    else:
        output.say("There is nothing to prune.")
