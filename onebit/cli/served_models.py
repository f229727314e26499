"""Which of a running server's models a command means, from the names typed and the server's status."""

from collections.abc import Mapping, Sequence
from typing import Any

from onebit.errors import UsageError, did_you_mean
from onebit.host.instances import Instance
from onebit.plan.purposes import AGENT_CONTEXT


def serves_everything(instance: Instance) -> bool:
    """Whether it runs with --all, so that a reload adds new models."""
    import psutil

    try:
        return "--all" in psutil.Process(instance.pid).cmdline()
    except psutil.Error:
        return False


def _normalised(name: str) -> str:
    """As in a request, letter case and Ollama's usual tag do not matter."""
    return name.lower().removesuffix(":latest")


def _main_names(models: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Maps every name to which a model answers to its main one."""
    by_file = {
        _normalised(name): model["name"]
        for model in reversed(models)
        for name in model["plan"].get("file_names", ())
    }
    return by_file | {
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


def _ability(model: Mapping[str, Any], status: Mapping[str, Any]) -> tuple[object, ...]:
    plan = model["plan"]
    is_fallback = _normalised(status.get("fallback_model") or "") in _main_names([model])
    context = min(plan["longest_context"], AGENT_CONTEXT)
    return (
        model.get("supports_tools"),
        is_fallback,
        plan.get("purpose") != "chat",
        context,
        plan["memory"]["weights_bytes"],
    )


def pick_chat_model(
    status: Mapping[str, Any], typed: str | None, profile: str | None = None, for_agent: bool = False
) -> str:
    """The model or preset named, else the profile's, else the one that is meant for this use."""
    models = [each for each in status["models"] if each["plan"]["mode"] == "chat"]
    names = [each["name"] for each in models]
    if not models:
        raise UsageError("This server has no chat model.", "`onebit status` shows what it serves.")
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
    meant = [each for each in models if each["plan"].get("purpose") == ("agent" if for_agent else "chat")]
    chatting = [each for each in models if each["plan"].get("purpose") != "editor"] or models
    if for_agent:  # What happens to be loaded says nothing of what can drive one.
        ablest = [max(meant or chatting, key=lambda each: _ability(each, status))]
    else:
        ablest = [each for each in meant or chatting if each["state"] == "ready"]
    for choice in (of_profile, meant, chatting, ablest):
        if len(choice) == 1:
            return str(choice[0]["name"])
    raise UsageError("This server has several chat models.", f"Give --model with one of: {', '.join(names)}.")
