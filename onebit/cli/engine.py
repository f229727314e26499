"""`onebit engine`."""

import shlex
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any

import typer

from onebit.builds import store
from onebit.cli import completion, output
from onebit.config.schema import DEVICE, FAMILIES
from onebit.config.secrets import hide_secrets
from onebit.errors import EngineError, UsageError, did_you_mean

app = typer.Typer(help="List, add, switch and remove engines.")

EngineName = Annotated[
    str, typer.Argument(metavar="NAME", help="The engine.", autocompletion=completion.engines)
]
DeviceOption = Annotated[
    str | None,
    typer.Option(
        "--device",
        metavar="DEVICE",
        help="For this device only.",
        autocompletion=completion.for_setting("device"),
    ),
]
FamilyOption = Annotated[
    str | None,
    typer.Option(
        "--family",
        metavar="FAMILY",
        help=f"Whose rules apply: {', '.join(FAMILIES)}. Default: the pin's, or else unknown.",
    ),
]
CommandOption = Annotated[
    str | None,
    typer.Option(
        "--command",
        metavar="LINE",
        help="With --kind openai: the line that starts it, with {port}, and any of {model}, {host}, {ctx}, "
        "{slots} and {name}. No shell runs it.",
    ),
]
_RELOAD = "A running server keeps its engine until `onebit reload`."


def parse_device(text: str | None) -> str | None:
    """None for `auto`."""
    try:
        device = "auto" if text is None else DEVICE.read(text, "")
    except ValueError as expected:
        raise UsageError(f"--device is {text!r}.", f"Give {expected}.") from None
    return None if device == "auto" else str(device)


def parse_family(text: str | None) -> str | None:
    family = "unknown" if text is None else text.strip().lower()
    if family not in (*FAMILIES, "unknown"):
        raise UsageError(
            f"--family is {text!r}.",
            f"{did_you_mean(family, FAMILIES)}Give {', '.join(FAMILIES)} or unknown.",
        )
    return None if family == "unknown" else family


def describe(engine: store.EngineRecord) -> dict[str, Any]:
    return engine.to_json() | {
        "command": hide_secrets(engine.command),
        "current_for": store.current_for(engine.name),
    }


def _report_current(as_json: bool, before: dict[str, str]) -> None:
    current = store.current_names()
    if as_json:
        output.print_json({"current": current})
        return
    changed = [device for device in store.BY_PREFERENCE if before.get(device) != current.get(device)]
    for device in changed:
        output.say(f"{device}: {current.get(device, 'no engine')} (was {before.get(device, 'none')})")
    if changed:
        output.note(_RELOAD)


def _keep_if_old(names: Iterable[str]) -> None:
    """Whoever switches to an old engine has chosen it."""
    from onebit.builds.moved_pins import is_old

    for engine in map(store.get_engine, set(names)):
        if is_old(engine):
            store.save_engine(replace(engine, follows_pin=False))
            output.note(
                f"`onebit upgrade` now leaves {engine.name} alone. `onebit build` follows the pin again."
            )


@app.command("list")
def list_engines(as_json: output.JsonFlag = False) -> None:
    """List the engines, and the devices that each is current for."""
    engines = []
    for name in store.names():
        try:
            engines.append(store.get_engine(name))
        except UsageError as error:
            output.warn(error.message, error.hint)
    for engine in engines:
        if not engine.binary.exists():
            output.warn(
                f"The binary of {engine.name} is gone: {engine.binary}.", "Build it again or remove it."
            )
    if as_json:
        output.print_json({"engines": [describe(engine) for engine in engines]})
    elif not engines:
        output.note("There are no engines yet. Make one with `onebit build`.")
    else:
        rows = [
            (
                engine.name,
                ", ".join(store.current_for(engine.name)),
                ", ".join(engine.devices),
                engine.family or ("unknown" if engine.can_be_current else engine.kind),
                _origin(engine),
                (engine.created or "")[:10],
            )
            for engine in engines
        ]
        output.table(("Name", "Current for", "Devices", "Family", "Source", "Date"), rows)


def _origin(engine: store.EngineRecord) -> str:
    if engine.command:
        return shlex.join(hide_secrets(engine.command))
    place = f"pin {engine.pin}" if engine.pin else engine.source or str(engine.binary)
    commit = f" at {engine.commit[:7]}" if engine.commit else ""
    patches = "".join(f" + {patch['name']}" for patch in engine.patches)
    return place + commit + patches + "".join(f" {key}={value}" for key, value in engine.cmake.items())


@app.command()
def add(
    name: Annotated[str, typer.Argument(metavar="NAME", help="What to call it.")],
    binary: Annotated[
        str | None, typer.Option("--binary", metavar="PATH", help="A llama-server or Lucebox, or its folder.")
    ] = None,
    kind: Annotated[
        str, typer.Option("--kind", metavar="KIND", help="llama, lucebox, or openai for any other server.")
    ] = store.LLAMA,
    command: CommandOption = None,
    family: FamilyOption = None,
    as_json: output.JsonFlag = False,
) -> None:
    """Register a server that was built or installed elsewhere. It stays where it is."""
    from onebit.engines.kind import EngineToAdd
    from onebit.engines.registry import add_engine

    engine = add_engine(kind, EngineToAdd(name, binary, command, parse_family(family)))
    if as_json:
        output.print_json(describe(engine))
        return
    if not engine.can_be_current:
        output.say(
            f"Added {name}. Serve a model on it with `onebit serve MODEL --engine {shlex.quote(name)}`."
        )
        return
    current = store.current_for(name)
    state = (
        f"It is current for {', '.join(current)}."
        if current
        else f"`onebit engine use {shlex.quote(name)}` switches to it."
    )
    output.say(f"Added {name}, which serves {', '.join(engine.devices)}. {state}")


@app.command()
def use(name: EngineName, device: DeviceOption = None, as_json: output.JsonFlag = False) -> None:
    """Make an engine current for the device that it was made for."""
    before = store.current_names()
    engine = store.use_engine(name, parse_device(device))
    _keep_if_old([name])
    if before == store.current_names() and not as_json:
        output.say(f"{name} already is current for {', '.join(store.current_for(name))}.")
    _report_current(as_json, before)
    for other in engine.devices:
        if not device and other not in store.current_for(name):
            output.note(
                f"{other} keeps {before[other]}. "
                f"`onebit engine use {shlex.quote(name)} --device {shlex.quote(other)}` switches it too."
            )


@app.command()
def rollback(device: DeviceOption = None, as_json: output.JsonFlag = False) -> None:
    """Undo the last switch of engines. Repeat it to go further back."""
    before = store.current_names()
    _keep_if_old(store.rollback(parse_device(device)).values())
    _report_current(as_json, before)


@app.command()
def remove(
    name: EngineName,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove it even if it is current.")] = False,
    as_json: output.JsonFlag = False,
) -> None:
    """Forget an engine, and delete its files if onebit built it."""
    from onebit.builds.registering import remove_engine

    before, devices = store.current_names(), ", ".join(store.current_for(name))
    if devices and not output.confirm(f"{name} is current for {devices}. Remove it?", yes):
        raise UsageError(
            f"{name} is the current engine for {devices}.",
            "Switch to another with `onebit engine use NAME`, or give --yes.",
        )
    remove_engine(name)
    if not as_json:
        output.say(f"Removed {name}.")
    _report_current(as_json, before)


@app.command()
def path(device: DeviceOption = None, as_json: output.JsonFlag = False) -> None:
    """Print a folder that always holds the current llama-server, for other programs to use."""
    wanted = parse_device(device)
    folder, current = store.stable_folder(wanted), store.current_names()
    name = current.get(wanted or store.best_device(current) or "")
    if name is None:
        raise EngineError(
            f"There is no current engine{f' for {wanted}' if wanted else ''}.",
            f"Run `onebit build --device {shlex.quote(wanted)}`." if wanted else "Run `onebit build`.",
        )
    store.mend_links(name)
    if as_json:
        output.print_json({"path": str(folder), "binary": str(folder / store.SERVER), "engine": name})
    else:
        output.say(str(folder))
