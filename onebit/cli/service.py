"""`onebit service`: systemd units."""

from typing import TYPE_CHECKING, Annotated

import typer

from onebit.cli import completion, output

if TYPE_CHECKING:
    from onebit.app.service import Made, Request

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


def _request(
    profiles: list[str] | None,
    everything: bool,
    worker: bool,
    name: str | None,
    socket: bool,
    system: bool,
    run_as: str | None,
) -> "Request":
    from onebit.app.service import Request
    from onebit.app.service_probe import Target

    target = Target(tuple(dict.fromkeys(profiles or ())), everything, worker)
    return Request(target, name, socket, system, run_as)


def _warn(made: "Made") -> list[dict[str, str]]:
    for message, hint in made.warnings:
        output.warn(message, hint)
    return [{"message": message, "hint": hint} for message, hint in made.warnings]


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
    from onebit.app import service

    made = service.make(_request(profiles, everything, worker, name, socket, system, run_as), plan=False)
    warnings = _warn(made)
    if as_json:
        output.print_json({"name": made.name, "files": made.files, "warnings": warnings})
    elif socket:
        output.say("\n".join(f"# {file}\n{text}" for file, text in made.files.items()).removesuffix("\n"))
    else:
        output.say(made.files[made.to_enable].removesuffix("\n"))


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
    from onebit.app import service
    from onebit.desktop.manager import find_manager

    manager = find_manager(system)
    made = service.install(
        _request(profiles, everything, worker, name, socket, system, run_as), manager, force
    )
    warnings, paths = _warn(made), [manager.folder / file for file in made.files]
    if as_json:
        output.print_json({"name": made.name, "written": paths, "warnings": warnings})
        return
    for path in paths:
        output.say(f"Wrote {path}")
    if not manager.running:
        output.note(f"No running systemd was found. Once there is one: {manager.advice('daemon-reload')}")
    output.note(f"Start it, now and from now on: {manager.advice('enable', '--now', made.to_enable)}")
    output.note(f"If it is running already:      {manager.advice('restart', made.to_enable)}")
    output.note(f"Follow its log:                {manager.advice('-fu', made.name, program='journalctl')}")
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
    from onebit.app import service
    from onebit.desktop.manager import find_manager

    request = _request(profiles, everything, worker, name, socket, system, run_as)
    removed = service.uninstall(request, find_manager(system), force)
    if as_json:
        output.print_json({"removed": removed})
        return
    for path in removed:
        output.say(f"Removed {path}")
