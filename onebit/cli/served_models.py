"""Which of a running server's models a command means, from the names typed and the server's status."""

from collections.abc import Mapping, Sequence
from typing import Any

from onebit.errors import UsageError, did_you_mean


def _normalised(name: str) -> str:
    """As in a request, letter case and Ollama's usual tag do not matter."""
    return name.lower().removesuffix(":latest")


def _main_names(models: list[dict[str, Any]]) -> dict[str, str]:
    """Maps every name to which a model answers to its main one."""
    return {
        _normalised(name): model["name"]
        for model in models
        for name in (model["profile"], *model["presets"], *model["aliases"], model["name"])
        if name
    }


def named_models(models: list[dict[str, Any]], typed: Sequence[str]) -> list[str]:
    """A lone model needs no name. It answers requests under any name, but a mistyped one must not unload it."""
    served, known = [model["name"] for model in models], _main_names(models)
    if not typed and len(served) > 1:
        raise UsageError("Several models are served, and none is named.", f"Name one of {', '.join(served)}.")
    for name in typed:
        if _normalised(name) not in known:
            raise UsageError(
                f"{name!r} is not being served.",
                f"{did_you_mean(name, served)}There are: {', '.join(served)}.",
            )
    return list(dict.fromkeys(known[_normalised(name)] for name in typed)) or served


def pick_chat_model(status: Mapping[str, Any], typed: str | None, profile: str | None = None) -> str:
    """The model or preset named, else the profile's, else the only chat model, else the only one that is loaded."""
    models = [each for each in status["models"] if each["plan"]["mode"] == "chat"]
    names = [each["name"] for each in models]
    if not models:
        raise UsageError("This server has no chat model.", "Embedding and reranking models cannot chat.")
    if typed:
        presets = [name for each in models for name in each["presets"]]
        known = _main_names(models) | {_normalised(name): name for name in presets}
        if _normalised(typed) in known:
            return known[_normalised(typed)]
        raise UsageError(
            f"This server has no chat model named {typed!r}.",
            f"{did_you_mean(typed, names + presets)}It has: {', '.join(names + presets)}.",
        )
    of_profile = [each for each in models if profile and (each["profile"] or "").lower() == profile.lower()]
    for choice in (of_profile, models, [each for each in models if each["state"] == "ready"]):
        if len(choice) == 1:
            return str(choice[0]["name"])
    raise UsageError("This server has several chat models.", f"Give --model with one of: {', '.join(names)}.")
