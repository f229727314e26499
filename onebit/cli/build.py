"""`onebit build`."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onebit.cli import completion, output, progress
from onebit.cli.engine import FamilyOption, describe, parse_device, parse_family

if TYPE_CHECKING:
    from onebit.builds.recipe import BuildOptions


def build(
    device: Annotated[
        str | None,
        typer.Option(
            "--device",
            metavar="DEVICE",
            help="One of hrx, vulkan, hip, cpu. Default: the best that can be built here.",
            autocompletion=completion.for_setting("device"),
        ),
    ] = None,
    pin: Annotated[
        str | None,
        typer.Option("--pin", metavar="NAME", help="upstream, hrx or hrx-next. Default: the device's own."),
    ] = None,
    git: Annotated[
        str | None, typer.Option("--git", metavar="URL", help="Build this repository instead of a pin.")
    ] = None,
    commit: Annotated[
        str | None, typer.Option("--commit", metavar="ID", help="The commit of --git, full or short.")
    ] = None,
    source: Annotated[
        Path | None, typer.Option("--source", metavar="DIR", help="Build a copy of this tree, offline.")
    ] = None,
    patch: Annotated[
        list[Path] | None, typer.Option("--patch", metavar="FILE", help="Apply a patch first. Repeatable.")
    ] = None,
    no_patches: Annotated[
        bool, typer.Option("--no-patches", help="Build the pin as upstream has it, without onebit's patches.")
    ] = False,
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="Name the engine, and leave the current one current."),
    ] = None,
    family: FamilyOption = None,
    gfx: Annotated[
        str | None,
        typer.Option("--gfx", metavar="TARGET", help="For hip and hrx, such as gfx1151. Default: detected."),
    ] = None,
    rocm_path: Annotated[
        Path | None, typer.Option("--rocm-path", metavar="DIR", help="Where ROCm (hip) or TheRock (hrx) is.")
    ] = None,
    runtime_commit: Annotated[
        str | None, typer.Option("--runtime-commit", metavar="ID", help="For hrx: the commit of hrx-system.")
    ] = None,
    cmake: Annotated[
        list[str] | None,
        typer.Option("--cmake", metavar="NAME=VALUE", help="A further CMake option. Repeatable."),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(
            "--jobs",
            "-j",
            metavar="N",
            min=1,
            max=4096,
            help="Compilers at once. Default: by cores and memory.",
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the steps, and change nothing.")] = False,
    as_json: output.JsonFlag = False,
) -> None:
    """Build a pinned llama.cpp for a device. Without --name it becomes that device's current engine."""
    from onebit.builds.recipe import BuildOptions

    options = BuildOptions(
        device=parse_device(device) or "auto",
        pin=pin,
        git=git,
        commit=commit,
        source=source,
        patches=tuple(patch or ()),
        no_patches=no_patches,
        name=name,
        family=parse_family(family),
        gfx=gfx,
        rocm_path=rocm_path,
        runtime_commit=runtime_commit,
        cmake=tuple(cmake or ()),
        jobs=jobs,
    )
    if dry_run:
        _print_steps(options, as_json)
    elif as_json:
        output.print_json(_build(options))
    else:
        output.say(str(_build(options)["binary"]))


def build_with_progress(device: str) -> None:
    """Build the device's pin and make it current. Prints to stderr alone."""
    from onebit.builds.recipe import BuildOptions

    _build(BuildOptions(device))


def _print_steps(options: "BuildOptions", as_json: bool) -> None:
    from onebit.builds.builder import describe_steps
    from onebit.builds.recipe import recipe_for

    recipe = recipe_for(options, output.warn)
    steps = describe_steps(recipe)
    if as_json:
        missing = [asdict(each) for each in recipe.missing]
        output.print_json(
            {"name": recipe.engine_name(), "device": recipe.device, "steps": steps, "missing": missing}
        )
        return
    for number, step in enumerate(steps, 1):
        output.say(f"{number}. {step}")
    for each in recipe.missing:
        output.warn(f"The build needs {each.name}:", each.fix)


def _build(options: "BuildOptions") -> dict[str, object]:
    from onebit.builds import builder, store
    from onebit.builds.recipe import recipe_for

    with progress.resumable() as display:
        recipe = recipe_for(options, display.warn)
        before = store.current_names().get(recipe.device)
        outcome = builder.build(recipe, display)
    name, serves = outcome.engine.name, store.current_for(outcome.engine.name)
    said = f"Built {name}." if outcome.compiled else f"{name} is up to date."
    if serves:
        said += f" It is current for {', '.join(serves)}."
    if recipe.device not in serves:
        said += f" {before} stays current for {recipe.device}: `onebit qualify {shlex.quote(name)}` compares the two,"
        said += f" and `onebit engine use {shlex.quote(name)}` switches."
    elif before not in (None, name):
        said += f" `onebit engine rollback` goes back to {before}."
    output.note(said)
    return describe(outcome.engine) | {"compiled": outcome.compiled}
