"""What `make run` does before it serves: build an engine and get a model, unless they are there.

It takes the arguments of `onebit serve`, since they may name a device, an engine or a model.
"""

import sys

import typer
from typer._click.exceptions import ClickException

from onebit.builds import store
from onebit.builds.moved_pins import is_old
from onebit.builds.recipe import best_buildable_device
from onebit.cli import output
from onebit.cli.fetching import fetch
from onebit.cli.options import AllFlag, Given, YesFlag, with_settings
from onebit.config import folders, profiles
from onebit.config.schema import Settings
from onebit.errors import OnebitError
from onebit.models import library, names, shortlist
from onebit.models.hub import UnavailableError


def device_to_build(settings: Settings) -> str | None:
    """Builds again only when the pin has moved. An engine that the user chose stays."""
    if settings.engine or settings.llama_server:
        return None
    current = store.current_engine(best_buildable_device() if settings.device == "auto" else settings.device)
    return None if current and current.binary.exists() and not is_old(current) else settings.device


def lacks_a_model(settings: Settings) -> bool:
    if settings.model or settings.default_model:
        return False
    return [entry.role for entry in library.scan(settings.model_dirs)].count("chat") != 1


def convert_small_model() -> str:
    """Returns the model's name in the library."""
    from scripts import convert

    output.note(f"Taking {convert.CHAT.repo} instead: enough to try onebit, but weak.")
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


@with_settings("model", "server")
def prepare(given: Given, everything: AllFlag = False, yes: YesFlag = False) -> None:
    for profile in () if everything else given.profiles or (None,):
        stack = profiles.stack(profile, given.layer)
        device, name = device_to_build(stack.settings), shortlist.starter()
        needs_model = lacks_a_model(stack.settings)
        try:
            fetch(stack, device, [name] if needs_model else [], yes=True)
        except UnavailableError as error:
            output.warn(error.message)
            name = convert_small_model()
            fetch(stack, device, [], yes=True)
        if needs_model:
            profiles.set_key("default_model", name)
            output.note(
                f"{name} is now the default model. `onebit config set default_model NAME` changes that."
            )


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
