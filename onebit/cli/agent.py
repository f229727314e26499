"""`onebit agent`: start a coding agent against the running server."""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from onebit.cli import output
from onebit.cli.options import ProfileOption
from onebit.errors import OnebitError
from onebit.host import instances

if TYPE_CHECKING:
    from onebit.manage.agent_settings import Server


def _describe_server(instance: instances.Instance, model: str | None, profile: str | None) -> "Server":
    from onebit.cli.served_models import pick_chat_model
    from onebit.config import folders
    from onebit.manage.agent_settings import ModelInfo, Server

    status = instance.status()
    served = [ModelInfo.of(card) for card in instance.get("/v1/models")["data"] if card["mode"] == "chat"]
    by_name = {each.name.lower(): each for each in served}
    chosen = by_name[pick_chat_model(status, model, profile, for_agent=True).lower()]
    folder = folders.state_dir() / "agents" / str(instance.port)
    return Server(instance.url, status.get("asks_for_keys", False), chosen, tuple(served), folder)


def _offer_server(
    missing: OnebitError, port: int | None, profile: str | None, model: str | None, yes: bool
) -> instances.Instance:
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
    name: Annotated[str, typer.Argument(metavar="AGENT", help="claude, codex, opencode, pi, qwen or aider.")],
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
    from onebit.manage import agents

    chosen = agents.agent_named(name)
    program = None if show or as_json else agents.find_program(chosen)
    try:
        instance = instances.find(port, profile)
    except instances.NotRunningError as missing:
        if not program:
            raise
        instance = _offer_server(missing, port, profile, model, yes)
        if not profile:
            model = None  # It named the file, which is now the only model.
    server = _describe_server(instance, model, profile)
    if lack := agents.lack_of_tools(chosen, server.model):
        if program:
            raise lack
        output.warn(f"{lack.message} {lack.hint}")
    if warning := agents.context_warning(chosen, server.model):
        output.warn(warning)
    prepared = agents.prepare(chosen, server, args or ())
    if program:
        output.note(
            f"{chosen.title} on {server.model.name} at {server.url}, {server.model.context:,} tokens.", "dim"
        )
        prepared.become_agent(program, instance.post("/onebit/key")["key"] if server.asks_for_keys else None)
    elif as_json:
        output.print_json(prepared.to_json())
    else:
        output.say("\n".join(prepared.shell_lines()))
