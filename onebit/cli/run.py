"""`onebit run`: from nothing to an answer."""

import os
import shlex
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from onebit.cli import completion, output
from onebit.cli.chat import read_question, talk
from onebit.cli.options import Given, YesFlag, hints_about, with_settings
from onebit.cli.serve import plan_or_fetch
from onebit.cli.served_models import pick_chat_model, serves_everything
from onebit.errors import NotNowError, OnebitError, UsageError
from onebit.host import instances

if TYPE_CHECKING:
    from onebit.config.layers import Stack


@with_settings(only=("device", "port"))
def run(
    given: Given,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL] [PROMPT]",
            help="A name from `onebit pull` or `onebit models`, or a file. Then what to ask, once.",
            autocompletion=completion.models,
        ),
    ] = None,
    yes: YesFlag = False,
) -> None:
    """Build, download and start whatever is missing, then chat. A server that it starts stays up."""
    from onebit.config.layers import COMMAND_LINE, from_command_line

    first, *rest = words or [""]
    is_file = first.lower().endswith(".gguf") or os.path.exists(first)
    model, prompt = ("", words or []) if len(first.split()) > 1 and not is_file else (first, rest)
    question = read_question(prompt)
    typed = {**given.layer.values, **from_command_line({"model": model} if model else {}).values}
    stack = given.stack().over(COMMAND_LINE, **typed)
    if instance := _running_for(stack):
        name = _among_running(instance, stack, model, yes)
        if "device" in typed:
            output.warn(f"--device does not apply to the server that runs on port {instance.port}.")
    else:
        options = [f"--{key}={value}" for key, value in typed.items()]
        instance = _start(stack, [*options, *(f"--profile={each}" for each in given.profiles)], yes)
        name = pick_chat_model(instance.status(), None)
    talk(instance, name, question)


def _running_for(stack: "Stack") -> instances.Instance | None:
    """The server that has the profile; else the one on the port that was asked for; else the only one."""
    from onebit.config.layers import Origin

    is_asked = stack.source("port").origin in (Origin.PROFILE, Origin.COMMAND_LINE)
    for profile in dict.fromkeys((stack.profile, None)):
        with suppress(instances.NotRunningError):
            return instances.find(stack.settings.port if is_asked else None, profile)
    return None


def _plan_chat(stack: "Stack", yes: bool) -> None:
    plan = plan_or_fetch(stack, yes)
    if plan.mode != "chat":
        serve = shlex.join(["onebit", "serve", plan.settings.model or plan.name])
        raise UsageError(f"{plan.name} is for {plan.mode}, and cannot chat.", f"Serve it with `{serve}`.")
    for notice in plan.warnings:
        output.warn(notice.message, notice.hint)


def _start(stack: "Stack", options: list[str], yes: bool) -> instances.Instance:
    from onebit.models.library import only_model
    from onebit.server.background import start_server

    with hints_about([each for each in options if not each.startswith("--port=")]):
        _plan_chat(stack, yes)
        if not (stack.settings.model or stack.settings.default_model):
            # Named, so that a reload still finds it once the library has grown.
            options = [*options, f"--model={only_model(stack.settings.model_dirs).name}"]
        instance = start_server(["serve", *options], lambda detail: output.note(detail, "dim"))
    output.note(f"The server runs at {instance.url} until `onebit stop --port {instance.port}`.")
    return instance


def _served_as(instance: instances.Instance, stack: "Stack", model: str) -> str | None:
    """The name under which the server has this model or profile, if it does."""
    from onebit.models import library

    status = instance.status()
    try:
        return pick_chat_model(status, model or stack.profile)
    except UsageError:
        if not (model or stack.profile):
            raise
    if not model:
        return None
    try:
        _, path = library.locate(str(stack.settings.model), stack.settings.model_dirs)
        path = path.resolve(strict=True)
    except library.NotDownloadedError:
        return None
    except FileNotFoundError:
        raise UsageError(f"There is no file {model}.", "See `onebit models`.") from None
    chatting = (each for each in status["models"] if each["plan"]["mode"] == "chat")
    same = (each for each in chatting if os.path.realpath(each["plan"]["model"]["path"]) == str(path))
    return next((str(each["name"]) for each in same), None)


def _among_running(instance: instances.Instance, stack: "Stack", model: str, yes: bool) -> str:
    """Others may be using the server, so it is never stopped to make way."""
    if name := _served_as(instance, stack, model):
        return name
    wanted = model or stack.profile
    if not serves_everything(instance):
        raise NotNowError(
            f"The server on port {instance.port} does not serve {wanted}.",
            f"Run `onebit stop --port {instance.port}` first, or start a second one with --port. "
            "`onebit serve --all` serves every model on one port.",
        )
    _plan_chat(stack, yes)
    left_out = instance.post("/onebit/reload")["left_out"]
    if name := _served_as(instance, stack, model):
        return name
    raise OnebitError(
        f"The server on port {instance.port} has been reloaded, and does not serve {wanted}.",
        " ".join(left_out) or "It serves only profiles, and what `onebit models` lists.",
    )
