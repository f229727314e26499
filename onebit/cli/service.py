"""`onebit service`: systemd units."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onebit.cli import completion, output

if TYPE_CHECKING:
    from onebit.manage.service.setups import Caution, Selection

app = typer.Typer(help="Run as a systemd unit: your own, or the system's.")

Profiles = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="PROFILE",
        help="What to serve. With none, what a bare `onebit serve` would.",
        autocompletion=completion.profiles,
    ),
]
All = Annotated[bool, typer.Option("--all", help="Serve every profile that names a model, and the library.")]
Worker = Annotated[bool, typer.Option("--worker", help="Run `onebit worker` in place of a server.")]
Name = Annotated[
    str | None, typer.Option("--name", metavar="UNIT", help="The unit's name. Default: onebit-PROFILE.")
]
Socket = Annotated[bool, typer.Option("--socket", help="Start at the first connection.")]
System = Annotated[bool, typer.Option("--system", help="A system unit, in place of a user unit.")]
RunAs = Annotated[
    str | None, typer.Option("--run-as", metavar="USER", help="The user that a system unit runs as.")
]
Force = Annotated[
    bool, typer.Option("--force", help="Even if onebit did not write the file, or it has been edited.")
]


def _selection(profiles: list[str] | None, everything: bool, worker: bool) -> "Selection":
    from onebit.manage.service.setups import Selection

    return Selection(tuple(dict.fromkeys(profiles or ())), everything, worker)


def report_cautions(cautions: "Sequence[Caution]") -> list[dict[str, str]]:
    """Prints them as warnings, and gives them as JSON."""
    for message, hint in cautions:
        output.warn(message, hint)
    return [each._asdict() for each in cautions]


def report_removed(paths: list[Path], as_json: bool) -> None:
    if as_json:
        output.print_json({"removed": paths})
        return
    for path in paths:
        output.say(f"Removed {path}")


@app.command("print")
def print_unit(
    profiles: Profiles = None,
    everything: All = False,
    worker: Worker = False,
    name: Name = None,
    socket: Socket = False,
    system: System = False,
    run_as: RunAs = None,
    as_json: output.JsonFlag = False,
) -> None:
    """Print the unit, and write nothing."""
    from onebit.manage.service import systemd

    options = systemd.UnitOptions(_selection(profiles, everything, worker), name, socket, system, run_as)
    rendered = systemd.render_units(options, plan=False)
    warnings = report_cautions(rendered.cautions)
    if as_json:
        output.print_json({"name": rendered.name, "files": rendered.files, "warnings": warnings})
    elif socket:
        output.say("\n".join(f"# {file}\n{text}" for file, text in rendered.files.items()).removesuffix("\n"))
    else:
        output.say(rendered.files[rendered.to_enable].removesuffix("\n"))


@app.command()
def install(
    profiles: Profiles = None,
    everything: All = False,
    worker: Worker = False,
    name: Name = None,
    socket: Socket = False,
    system: System = False,
    run_as: RunAs = None,
    force: Force = False,
    as_json: output.JsonFlag = False,
) -> None:
    """Plan the setup as the unit will see it, then write the unit."""
    from onebit.manage.service import systemd

    options = systemd.UnitOptions(_selection(profiles, everything, worker), name, socket, system, run_as)
    manager = systemd.find_manager(system)
    rendered = systemd.install(options, manager, force)
    warnings, paths = report_cautions(rendered.cautions), [manager.folder / file for file in rendered.files]
    if as_json:
        output.print_json({"name": rendered.name, "written": paths, "warnings": warnings})
        return
    for path in paths:
        output.say(f"Wrote {path}")
    if not manager.running:
        output.note(f"No running systemd was found. Once there is one: {manager.as_typed('daemon-reload')}")
    output.note(f"Start it, now and from now on: {manager.as_typed('enable', '--now', rendered.to_enable)}")
    output.note(f"If it is running already:      {manager.as_typed('restart', rendered.to_enable)}")
    output.note(
        f"Follow its log:                {manager.as_typed('-fu', rendered.name, program='journalctl')}"
    )
    if not system:
        output.note("Run it without a login too:    loginctl enable-linger")


@app.command()
def uninstall(
    profiles: Profiles = None,
    everything: All = False,
    worker: Worker = False,
    name: Name = None,
    socket: Annotated[bool, typer.Option("--socket", help="Not needed: the socket always goes too.")] = False,
    system: System = False,
    run_as: Annotated[str | None, typer.Option("--run-as", metavar="USER", help="Not needed.")] = None,
    force: Force = False,
    as_json: output.JsonFlag = False,
) -> None:
    """Stop the unit, and remove what onebit wrote."""
    from onebit.manage.service import systemd

    options = systemd.UnitOptions(_selection(profiles, everything, worker), name, socket, system, run_as)
    report_removed(systemd.uninstall(options, systemd.find_manager(system), force), as_json)
