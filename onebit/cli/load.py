"""`onebit load` and `onebit unload`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import typer

from onebit.cli import output
from onebit.cli.instance import PortOption, ProfileOption
from onebit.cli.output import JsonFlag
from onebit.errors import UsageError, did_you_mean
from onebit.host.instances import Instance, find

ModelsArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="MODEL", help="Names from `onebit status`. A lone model needs none."),
]


@dataclass(frozen=True)
class Change:
    loaded: list[str]
    unloaded: list[str]


def plain_name(name: str) -> str:
    """As in a request, letter case and Ollama's usual tag do not matter."""
    return name.lower().removesuffix(":latest")


def _chosen(models: list[dict[str, Any]], typed: Sequence[str]) -> list[str]:
    """A lone model answers requests under any name, but a mistyped name here must not unload it."""
    served = [model["name"] for model in models]
    if not typed and len(served) > 1:
        raise UsageError("Several models are served, and none is named.", f"Name one of {', '.join(served)}.")
    known = {
        plain_name(name): model["name"]
        for model in models
        for name in (model["profile"], *model.get("presets", ()), *model["aliases"])
        if name
    }
    for name in typed:
        if plain_name(name) not in known:
            raise UsageError(
                f"{name!r} is not being served.",
                f"{did_you_mean(name, served)}There are: {', '.join(served)}.",
            )
    return list(dict.fromkeys(known[plain_name(name)] for name in typed)) or served


def _apply(instance: Instance, action: str, typed: Sequence[str], everything: bool = False) -> Change:
    before = instance.status()["models"]
    for name in (
        [each["name"] for each in before if each["engine_pid"]] if everything else _chosen(before, typed)
    ):
        instance.post(f"/onebit/{action}", {"model": name})
    had_engine = {each["name"] for each in before if each["engine_pid"]}
    was_ready = {each["name"] for each in before if each["state"] == "ready"}
    after = instance.status()["models"]
    return Change(
        loaded=[each["name"] for each in after if each["state"] == "ready" and each["name"] not in was_ready],
        unloaded=[each["name"] for each in after if not each["engine_pid"] and each["name"] in had_engine],
    )


def _show_change(change: Change, as_json: bool, unchanged: str) -> None:
    if as_json:
        output.print_json(asdict(change))
    else:
        done = [f"{what.capitalize()} {', '.join(names)}." for what, names in asdict(change).items() if names]
        output.say(" ".join(done) or unchanged)


def load(
    names: ModelsArgument = None,
    port: PortOption = None,
    profile: ProfileOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Load models of the running server now, and wait until they answer. Others may leave to make room."""

    _show_change(_apply(find(port, profile), "load", names or ()), as_json, "Already loaded.")


def unload(
    names: ModelsArgument = None,
    everything: Annotated[bool, typer.Option("--all", help="Every model that is loaded.")] = False,
    port: PortOption = None,
    profile: ProfileOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Let a model's requests finish, then free its memory. Its next request loads it again."""

    instance = find(port, profile)
    if names and everything:
        raise UsageError("Both --all and a model are given.", "Give one of the two.")
    _show_change(_apply(instance, "unload", names or (), everything), as_json, "Nothing to unload.")
