"""The engines that replace old ones: their recipes, and verifying them on the user's own setups."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from onebit.bench.qualify.pause import Confirm, other_servers_paused
from onebit.builds import store
from onebit.builds.recipe import BuildOptions, Recipe, recipe_for
from onebit.builds.steps import Watcher
from onebit.config import profiles
from onebit.config.layers import Stack, derived
from onebit.engines.registry import make_plan
from onebit.errors import NotNowError, OnebitError
from onebit.host import instances
from onebit.plan.values import Plan
from onebit.verify import results
from onebit.verify.suite import verify_setup


@dataclass(frozen=True)
class Replacement:
    old: store.EngineRecord
    recipe: Recipe
    """It has a name, so that its build switches nothing."""
    devices: list[str]

    @property
    def name(self) -> str:
        return self.recipe.engine_name()


def replacements_for(old: store.EngineRecord, watcher: Watcher) -> Iterator[Replacement]:
    """It takes two where the new pin lacks a back end of the old, as `hrx-next` lacks Vulkan."""
    devices = [device for device in old.devices if device in store.current_for(old.name)]
    while devices:
        options = BuildOptions(devices[0])
        if devices[0] == old.devices[0]:
            rocm = Path(old.rocm_path) if old.rocm_path and os.path.isdir(old.rocm_path) else None
            cmake = tuple(f"{name}={value}" for name, value in old.cmake.items())
            options = replace(options, gfx=old.gfx, rocm_path=rocm, cmake=cmake)
        recipe = recipe_for(options, watcher.warn)
        named = replace(recipe, request=replace(options, name=recipe.engine_name()))
        yield Replacement(old, named, [device for device in devices if device in recipe.backends])
        devices = [device for device in devices if device not in recipe.backends]


def _setups(watcher: Watcher) -> Iterator[Plan]:
    """The user's profiles, the model of config.yaml, and what is being served from a shipped profile or none."""
    own = {None, *profiles.own()}
    stacks = [each for each in profiles.readable_stacks() if each.profile in own and each.settings.model]
    for instance in instances.running():
        with suppress(OnebitError):
            for model in [] if instance.trial else instance.status()["models"]:
                if model["state"] != "unloaded" and model["profile"] not in profiles.own():
                    served = {"model": model["plan"]["model"]["path"], "device": model["device"]}
                    stacks.append(profiles.stack(model["profile"]).over(derived("upgrade"), **served))
    for stack in stacks:
        try:
            yield make_plan(stack, strict=False)
        except OnebitError as error:
            watcher.warn(f"{stack.profile or stack.settings.model} cannot be verified: {error.message}")


def setups_to_verify(replacements: Sequence[Replacement], watcher: Watcher) -> list[tuple[Plan, Replacement]]:
    """Those that the switch would move to another engine. Of two with the same command, one is enough."""
    moved = {
        plan.argv: (plan, each)
        for plan in (_setups(watcher) if replacements else ())
        for each in replacements
        if plan.engine.name == each.old.name
        and plan.device in each.devices
        and not (plan.settings.engine or plan.settings.llama_server)
        and plan.settings.family in (None, each.recipe.family)
    }
    return list(moved.values())


def _checks(stack: Stack, watcher: Watcher, only: list[str] | None = None) -> list[results.Check]:
    """A failure to start is one more check, so that a setup which starts on neither engine is no regression."""
    try:
        return verify_setup(stack, watcher.step, only)
    except NotNowError:
        raise
    except OnebitError as error:
        return [results.Check("fail", error.message, error.hint, name="start")]


def _verify(plan: Plan, replacement: Replacement, watcher: Watcher) -> None:
    """As in `qualify`, only what the old engine did better counts against the new."""
    old, new, setup = replacement.old.name, replacement.name, plan.profile or plan.name
    after = _checks(plan.stack.over(derived("upgrade"), engine=new, device=plan.device), watcher)
    if not (doubts := [check.name for check in results.doubtful(after)]):
        return
    watcher.step(f"Comparing with {old}: {', '.join(doubts)}")
    if lost := results.regressions(_checks(plan.stack, watcher, doubts), after):
        raise OnebitError(
            " ".join([f"{setup} does worse on {new}.", *(f"{each.name}: {each.detail}" for each in lost)]),
            f"`onebit engine use {shlex.quote(old)}` keeps the old engine, and "
            f"`onebit engine use {shlex.quote(new)}` takes the new one all the same. "
            "After either, `onebit upgrade` does the rest.",
        )
    if not results.passed(after):
        watcher.warn(f"{setup} cannot show that {new} is right. It does no better on {old}.")


def verify(setups: Sequence[tuple[Plan, Replacement]], confirm: Confirm, watcher: Watcher) -> None:
    largest = max(
        (plan for plan, _ in setups), key=lambda plan: (plan.device != "cpu", plan.memory.total_bytes)
    )
    with other_servers_paused(largest, confirm, watcher.step):
        for plan, replacement in setups:
            _verify(plan, replacement, watcher)
