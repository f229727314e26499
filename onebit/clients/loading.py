"""Loading and unloading the models of a running instance, by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onebit.errors import UsageError, did_you_mean
from onebit.host.instances import Instance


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


def load(instance: Instance, names: Sequence[str]) -> Change:
    return _apply(instance, "load", names)


def unload(instance: Instance, names: Sequence[str], everything: bool) -> Change:
    if names and everything:
        raise UsageError("Both --all and a model are given.", "Give one of the two.")
    return _apply(instance, "unload", names, everything)
