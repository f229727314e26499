"""A reload as one transaction: all of it applies, or none.

Models whose engine changes, and new ones, are held: their requests wait. The old engines stop and the new
ones are tried. Only when every one of them has answered do names, settings and engines change, in one step.
"""

import asyncio
import time
from collections.abc import Callable, Sequence

from onebit.config.schema import Settings
from onebit.errors import NotNowError, OnebitError, error_for_exit
from onebit.plan.values import Plan
from onebit.runtime.fleet import Fleet
from onebit.runtime.launch import command_of, launch_of
from onebit.runtime.served_model import ServedModel
from onebit.runtime.tasks import as_onebit_error


def _needs_new_engine(model: ServedModel, plan: Plan) -> bool:
    running = model.supervisor.launch
    return running != launch_of(plan) if running else command_of(model.plan) != command_of(plan)


async def reload(
    fleet: Fleet, plans: Sequence[Plan], server: Settings, on_commit: Callable[[], None]
) -> dict[str, list[str]]:
    """Gives the names that were restarted, added and removed, and those of which it cut requests.

    `on_commit` runs within the one step.
    """
    return await fleet.change(lambda: _Reload(fleet, plans, server).run(on_commit))


class _Reload:
    def __init__(self, fleet: Fleet, plans: Sequence[Plan], server: Settings) -> None:
        self._fleet, self._server, self._before = fleet, server, fleet.models
        known = fleet.models
        if fleet.takes_any_name and len(plans) == 1:
            # A lone model is the same model under another name, so that requests for it are held too.
            known = {plans[0].name: next(iter(known.values()))}
        self._plans = {known.get(plan.name) or fleet.new_model(plan): plan for plan in plans}
        old = set(self._before.values())
        self._added = [model for model in self._plans if model not in old]
        self._removed = [model for model in self._before.values() if model not in self._plans]
        self._changed = [m for m, plan in self._plans.items() if m in old and _needs_new_engine(m, plan)]
        self._restarted = [model for model in self._changed if model.staying]
        self._tried = [model for model in self._plans if self._must_start(model)]
        self._were_loaded = [model for model in self._before.values() if model.staying]

    def _must_start(self, model: ServedModel) -> bool:
        settings = self._plans[model].settings
        if model in self._added:
            return settings.preload or settings.keep_loaded
        if model in self._changed:
            return model.staying or settings.keep_loaded
        return settings.keep_loaded and not model.keep_loaded and not model.staying

    async def run(self, on_commit: Callable[[], None]) -> dict[str, list[str]]:
        fleet, failure = self._fleet, None
        cut_before = {model: model.supervisor.requests_cut for model in self._before.values()}
        with fleet.holding({*self._added, *self._changed, *self._tried}):
            try:
                await self._try_new_engines()
            except Exception as error:
                failure = as_onebit_error(error)
                await self._roll_back()
            else:
                self._commit()
                on_commit()
        if failure:
            outcome = await self._load_what_was_loaded()
            raise error_for_exit(failure.exit_code)(f"{outcome} {failure.message}", failure.hint)
        if leaving := [model.departure for model in fleet.arbiter.residents if model.departure]:
            await asyncio.wait(leaving, timeout=self._server.drain_timeout)
        cut = [model for model, count in cut_before.items() if model.supervisor.requests_cut > count]
        groups = {"restarted": self._restarted, "added": self._added, "removed": self._removed, "cut": cut}
        return {what: [model.name for model in models] for what, models in groups.items()}

    async def _stop(self, models: Sequence[ServedModel], why: str) -> None:
        if stops := [self._fleet.arbiter.retire(m, why) for m in models if m.resident or m.departure]:
            await asyncio.wait(stops)

    async def _try_new_engines(self) -> None:
        fleet = self._fleet
        # A request for a new model must wait for the outcome, and not go to a fallback.
        fleet.models = self._before | {model.name: model for model in self._added}
        fleet.arbiter.set_limits(self._server)
        for model in fleet.models.values():
            model.keep_loaded = model in self._plans and self._plans[model].settings.keep_loaded
        await self._stop([*self._changed, *self._tried], "for a reload")
        for model in self._tried:
            model.plan_before_trial = model.plan
            model.supervisor.adopt(self._plans[model])
            try:
                await fleet.arbiter.admit(model)
                await model.supervisor.started()
            except OnebitError as error:
                named = f"{self._plans[model].name} did not start: {error.message}"
                raise error_for_exit(error.exit_code)(named, error.hint) from None
            model.last_used = time.monotonic()

    def _commit(self) -> None:
        fleet = self._fleet
        for model, plan in self._plans.items():
            if not model.plan_before_trial:
                model.supervisor.adopt(plan)
            model.plan_before_trial, model.corrections = None, []
        fleet.server = self._server
        fleet.models = {plan.name: model for model, plan in self._plans.items()}
        fleet.has_served_several |= len(fleet.models) > 1
        for model in self._removed:
            refusal = NotNowError(f"{model.name} is no longer served.", "See /v1/models.")
            fleet.turn_away(model, refusal)
            if model.resident:
                fleet.arbiter.retire(model, "since a reload removed it")
            else:
                model.supervisor.refuse(refusal)
        fleet.arbiter.shrink()

    async def _roll_back(self) -> None:
        fleet = self._fleet
        await self._stop(self._tried, "since the reload failed")
        for model in self._tried:
            if model.plan_before_trial:
                model.supervisor.adopt(model.plan_before_trial)
                model.plan_before_trial = None
            model.supervisor.forget_failed_start()
        for model in self._added:
            model.supervisor.refuse(NotNowError(f"{model.name} is not served: the reload failed."))
        for model in self._before.values():
            model.keep_loaded = model.settings.keep_loaded
        fleet.models = self._before
        fleet.arbiter.set_limits(fleet.server)

    async def _load_what_was_loaded(self) -> str:
        """Gives a sentence on how that went."""
        lost = []
        for model in self._were_loaded:
            try:
                if not model.staying or model in self._tried:
                    await self._fleet.load(model)
            except OnebitError as error:
                lost.append(f"{model.name} does not start on it now: {error.message}")
        if lost:
            return " ".join(["onebit went back to the previous plan, but", *lost])
        return "Nothing has changed: onebit went back to the previous plan."
