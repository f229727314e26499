"""What `make run` does before it serves: build an engine and get a model, unless they are there.

It takes the arguments of `onebit serve`, since they may name a device, an engine or a model.
"""

import sys

import typer
from typer._click.exceptions import ClickException

from onebit.builds import store
from onebit.builds.pins import get_pin
from onebit.builds.recipe import best_buildable_device
from onebit.cli import output
from onebit.cli.build import build_with_progress
from onebit.cli.options import AllFlag, Given, YesFlag, with_settings
from onebit.cli.pull import pull_with_progress
from onebit.config import folders, profiles
from onebit.config.devices import device_profile
from onebit.config.schema import Settings
from onebit.errors import OnebitError
from onebit.models import library, names
from onebit.models.facts import SERVABLE

STARTER = str(library.NoModelError.STARTER)


def ensure_engine(settings: Settings) -> None:
    """Builds again only when the pin has moved. An engine that the user chose stays."""
    if settings.engine or settings.llama_server:
        return
    device = best_buildable_device() if settings.device == "auto" else settings.device
    pin, current = get_pin(device_profile(device).build.pin), store.current_engine(device)
    if current and current.binary.exists():
        built = [engine.commit or "" for engine in store.list_engines() if device in engine.devices]
        if current.pin != pin.name or any(commit.startswith(pin.repository.commit) for commit in built):
            return
    build_with_progress(settings.device)


def get_starter() -> str:
    """Returns the model's name in the library."""
    from onebit.models.hub import UnavailableError
    from scripts import convert

    try:
        pull_with_progress(STARTER)
        return STARTER
    except UnavailableError as error:
        output.warn(error.message, f"Taking {convert.CHAT.repo} instead: enough to try onebit, but weak.")
    target = folders.models_dir() / convert.CHAT.file_name
    try:
        if not target.exists():
            convert.download_and_convert(convert.CHAT, target)
    except OSError as error:
        raise OnebitError(
            f"Cannot get {convert.CHAT.repo} either: {str(error).strip().splitlines()[0]}",
            "Name a model of your own, as in `make run ARGS=model.gguf`.",
        ) from None
    return names.stem(target.name)


def ensure_model(settings: Settings) -> None:
    if settings.model or settings.default_model:
        return
    servable = [entry for entry in library.scan(settings.model_dirs) if entry.role in SERVABLE]
    if [entry.role for entry in servable] != ["chat"]:
        name = get_starter()
        profiles.set_key("default_model", name)
        output.note(f"{name} is now the default model. `onebit config set default_model NAME` changes that.")


@with_settings("model", "server")
def prepare(given: Given, everything: AllFlag = False, yes: YesFlag = False) -> None:
    for profile in () if everything else given.profiles or (None,):
        settings = profiles.stack(profile, given.layer).settings
        ensure_engine(settings)
        ensure_model(settings)


def main(argv: list[str]) -> int:
    app = typer.Typer(add_completion=False)
    app.command(add_help_option=False)(prepare)
    try:
        return app(argv[: argv.index("--")] if "--" in argv else argv, standalone_mode=False) or 0
    except ClickException:  # `onebit serve` runs next, and says what is wrong or prints its help.
        return 0
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except OnebitError as error:
        output.note(f"error: {error.message}\n{error.hint}", "bold red")
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
