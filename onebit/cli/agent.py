"""`onebit agent`: start a coding agent against the running server."""

import os
import shlex
import shutil
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, NoReturn
from urllib.parse import urlsplit

import typer

from onebit.cli import output
from onebit.cli.agent_settings import Agent, ModelInfo, Server
from onebit.cli.chat_session import pick_model
from onebit.cli.instance import ProfileOption
from onebit.cli.requests import ask
from onebit.config import folders, secrets
from onebit.config.files import write_atomic
from onebit.errors import OnebitError, UsageError
from onebit.host.instances import Instance

if TYPE_CHECKING:
    from onebit.host.instances import Instance

_NO_KEY = "none"
"""Agents refuse to start without a key, also for a server that asks for none."""
_PROXIES = ("http_proxy", "HTTP_PROXY", "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY")


def find_program(agent: Agent) -> str:
    if (path := shutil.which(agent.program)) is None:
        raise UsageError(
            f"{agent.title} is not installed: there is no `{agent.program}` on PATH.",
            f"Get it with `{agent.install}`.",
        )
    return path


def _served(card: Mapping[str, Any]) -> ModelInfo:
    images = "image" in card["architecture"]["input_modalities"]
    trained = card["meta"]["n_ctx_train"]
    return ModelInfo(card["id"], card["longest_context"], card["context_length"], images, trained)


def describe_server(instance: Instance, model: str | None, profile: str | None) -> Server:
    key = ask(instance, "/onebit/key", key=next(iter(secrets.load(None)), None))["key"]
    served = [_served(card) for card in ask(instance, "/v1/models")["data"] if card["mode"] == "chat"]
    by_name = {each.name.lower(): each for each in served}
    chosen = by_name[pick_model(instance.status(), model, profile).lower()]
    return Server(
        instance.url, key, chosen, tuple(served), folders.state_dir() / "agents" / str(instance.port)
    )


def context_warning(agent: Agent, model: ModelInfo) -> str | None:
    if model.context >= agent.least_context:
        return None
    fix = "Serve the model with a larger --ctx-size, or fewer slots."
    if model.training_context and model.training_context < agent.least_context:
        fix = f"The model was trained for {model.training_context:,}, so choose one with a longer context."
    return (
        f"{model.name} takes {model.context:,} tokens a request, which is too few for {agent.title}: "
        f"its own instructions take about {agent.first_prompt:,}, and it needs {agent.least_context:,} or more "
        f"to work well. {fix}"
    )


def _past_proxies(url: str, inherited: Mapping[str, str]) -> dict[str, str]:
    """Without this, an agent would send its prompts for this machine to the user's web proxy."""
    if not any(inherited.get(name) for name in _PROXIES):
        return {}
    exempt = inherited.get("no_proxy") or inherited.get("NO_PROXY") or ""
    hosts = exempt if exempt == "*" else ",".join(filter(None, (exempt, urlsplit(url).hostname)))
    return {"no_proxy": hosts, "NO_PROXY": hosts}


@dataclass(frozen=True)
class AgentLaunch:
    argv: tuple[str, ...]
    env: Mapping[str, str | None]
    """Changes to the inherited environment, less the key. None unsets."""
    key_variable: str
    key: str | None = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        shown = f"${secrets.VARIABLE}" if self.key else _NO_KEY
        return {"argv": self.argv, "env": {**self.env, self.key_variable: shown}}

    def shell_lines(self) -> list[str]:
        """They name the key's variable, and never hold the key."""
        lines = [
            f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"
            for name, value in self.env.items()
        ]
        key = f'"${{{secrets.VARIABLE}:?set it to a key of this server}}"' if self.key else _NO_KEY
        return [*lines, f"export {self.key_variable}={key}", shlex.join(self.argv)]

    def become_agent(self, program: str) -> NoReturn:
        """Replaces this process, so that the terminal, signals and the exit status are the agent's own."""
        changed = {**os.environ, **self.env, self.key_variable: self.key or _NO_KEY}
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that would be inherited.
            signal.signal(number, signal.SIG_DFL)
        os.execve(program, self.argv, {name: value for name, value in changed.items() if value is not None})


def prepare(agent: Agent, server: Server, user_args: Sequence[str]) -> AgentLaunch:
    settings = agent.settings(server)
    for path, text in settings.files.items():
        write_atomic(path, text)
    env = {name: value for name, value in settings.env.items() if value is not None or name in os.environ}
    env |= _past_proxies(server.url, os.environ)
    return AgentLaunch((agent.program, *settings.args, *user_args), env, settings.key_variable, server.key)


def _offer_server(
    missing: OnebitError, port: int | None, profile: str | None, model: str | None, yes: bool
) -> "Instance":
    from onebit.server.background import serve_arguments, start_server

    arguments = serve_arguments(model, profile, port)
    if not output.confirm(f"{missing.message} Start `onebit {shlex.join(arguments)}` now?", yes):
        missing.hint += " With --yes, this command starts one."
        raise missing
    output.note("Starting the server.")
    instance = start_server(arguments, lambda detail: output.note(detail, "dim"))
    output.note(f"It runs at {instance.url} until `onebit stop --port {instance.port}`.")
    return instance


def agent(
    name: Annotated[str, typer.Argument(metavar="AGENT", help="claude, codex, opencode or aider.")],
    args: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGS]", help="Passed on to the agent.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            "-m",
            metavar="NAME",
            help="Which served model or preset; with no server, what to serve.",
        ),
    ] = None,
    port: Annotated[int | None, typer.Option(metavar="N", help="The instance on this port.")] = None,
    profile: ProfileOption = None,
    show: Annotated[
        bool, typer.Option("--print", help="Show the settings, to paste, and start nothing.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="As --print, in JSON.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="If no server runs, start one unasked.")] = False,
) -> None:
    """Start a coding agent against the running server, with its address, key, model and real context."""
    from onebit.cli.agent_settings import agent_named
    from onebit.host import instances

    chosen = agent_named(name)
    program = None if show or as_json else find_program(chosen)
    try:
        instance = instances.find(port, profile)
    except instances.NotRunningError as missing:
        if not program:
            raise
        instance = _offer_server(missing, port, profile, model, yes)
        if not profile:
            model = None  # It named the file, which is now the only model.
    server = describe_server(instance, model, profile)
    if warning := context_warning(chosen, server.model):
        output.warn(warning)
    prepared = prepare(chosen, server, args or ())
    if program:
        output.note(
            f"{chosen.title} on {server.model.name} at {server.url}, {server.model.context:,} tokens.", "dim"
        )
        prepared.become_agent(program)
    elif as_json:
        output.print_json(prepared.to_json())
    else:
        output.say("\n".join(prepared.shell_lines()))
