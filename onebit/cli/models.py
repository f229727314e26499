"""`onebit models`."""

from typing import Annotated

import typer

from onebit.cli import completion, output
from onebit.cli.output import JsonFlag
from onebit.config.values import show_bytes
from onebit.errors import UsageError

app = typer.Typer()


@app.callback(invoke_without_command=True)
def _bare(context: typer.Context, as_json: JsonFlag = False) -> None:
    """List the models on this machine, and whether each fits with one slot of 4096 tokens."""
    if context.invoked_subcommand is None:
        list_models(as_json)


@app.command("list")
def list_models(as_json: JsonFlag = False) -> None:
    """List the models on this machine, Ollama's among them."""
    from onebit.manage.models import catalogue

    found = catalogue()
    if as_json:
        output.print_json({"models": found})
    elif not found:
        output.say(
            "There are no models yet. Run `onebit pull OWNER/REPO`, or `onebit config set model_dirs DIR`."
        )
    else:
        output.table(
            ("Name", "Size", "Quant", "Architecture", "From", "Fits", "Use"),
            (
                (
                    each["name"],
                    each["size_bytes"] and show_bytes(each["size_bytes"]),
                    each["quant"],
                    each["architecture"],
                    each["source"],
                    output.yes_or_no(each["fits"]),
                    each["role"] or f"unusable: {each['problem']}",
                )
                for each in found
            ),
        )


@app.command()
def remove(
    name: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A name from `onebit models`.", autocompletion=completion.models
        ),
    ],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Delete a model's files, after listing them and asking."""
    from onebit.manage import model_removal

    found, users = model_removal.removal_of(name)
    freed = found.freed_bytes
    for path in found.files:
        output.note(f"  {path}")
    if users:
        output.warn(f"{found.name} is named by {', '.join(users)}.", "Those will need another model.")
    if not output.confirm(f"Delete {found.name} and free {show_bytes(freed)}?", yes, default=False):
        raise UsageError(
            f"{found.name} has not been deleted.", "To delete it without being asked, add --yes."
        )
    model_removal.remove(found)
    if as_json:
        output.print_json({"removed": found.name, "files": found.files, "freed_bytes": freed})
    else:
        output.say(f"Deleted {found.name}, and freed {show_bytes(freed)}.")
