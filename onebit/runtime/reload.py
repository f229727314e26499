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


def _needs_new_engine(member: ServedModel, plan: Plan) -> bool:
    running = member.supervisor.launch
    return running != launch_of(plan) if running else command_of(member.plan) != command_of(plan)


async def reload(
    fleet: Fleet, plans: Sequence[Plan], server: Settings, on_commit: Callable[[], None]
) -> dict[str, list[str]]:
    """Gives the names that were restarted, added and removed, and those of which it cut requests.

    `on_commit` runs within the one step.
    """
    return await fleet.change(lambda: _Reload(fleet, plans, server).run(on_commit))


class _Reload:
    def __init__(self, fleet: Fleet, plans: Sequence[Plan], server: Settings) -> None:
        self._fleet, self._server, self._before = fleet, server, fleet.members
        known = fleet.members
        if fleet.takes_any_name and len(plans) == 1:
            # A lone model is the same model under another name, so that requests for it are held too.
            known = {plans[0].name: next(iter(known.values()))}
        self._plans = {known.get(plan.name) or fleet.new_member(plan): plan for plan in plans}
        old = set(self._before.values())
        self._added = [member for member in self._plans if member not in old]
        self._removed = [member for member in self._before.values() if member not in self._plans]
        self._changed = [m for m, plan in self._plans.items() if m in old and _needs_new_engine(m, plan)]
        self._restarted = [member for member in self._changed if member.staying]
        self._tried = [member for member in self._plans if self._must_start(member)]
        self._were_loaded = [member for member in self._before.values() if member.staying]

    def _must_start(self, member: ServedModel) -> bool:
        settings = self._plans[member].settings
        if member in self._added:
            return settings.preload or settings.keep_loaded
        if member in self._changed:
            return member.staying or settings.keep_loaded
        return settings.keep_loaded and not member.keep_loaded and not member.staying

    async def run(self, on_commit: Callable[[], None]) -> dict[str, list[str]]:
        fleet, failure = self._fleet, None
        cut_before = {member: member.supervisor.requests_cut for member in self._before.values()}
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
        if leaving := [member.departure for member in fleet.room.residents if member.departure]:
            await asyncio.wait(leaving, timeout=self._server.drain_timeout)
        cut = [member for member, count in cut_before.items() if member.supervisor.requests_cut > count]
        groups = {"restarted": self._restarted, "added": self._added, "removed": self._removed, "cut": cut}
        return {what: [member.name for member in members] for what, members in groups.items()}

    async def _stop(self, members: Sequence[ServedModel], why: str) -> None:
        if stops := [self._fleet.room.retire(m, why) for m in members if m.resident or m.departure]:
            await asyncio.wait(stops)

    async def _try_new_engines(self) -> None:
        fleet = self._fleet
        # A request for a new model must wait for the outcome, and not go to a fallback.
        fleet.members = self._before | {member.name: member for member in self._added}
        fleet.room.limits = self._server
        for member in fleet.members.values():
            member.keep_loaded = member in self._plans and self._plans[member].settings.keep_loaded
        await self._stop([*self._changed, *self._tried], "for a reload")
        for member in self._tried:
            member.plan_before_trial = member.plan
            member.supervisor.adopt(self._plans[member])
            try:
                await fleet.room.admit(member)
                await member.supervisor.started()
            except OnebitError as error:
                named = f"{self._plans[member].name} did not start: {error.message}"
                raise error_for_exit(error.exit_code)(named, error.hint) from None
            member.last_used = time.monotonic()

    def _commit(self) -> None:
        fleet = self._fleet
        for member, plan in self._plans.items():
            if not member.plan_before_trial:
                member.supervisor.adopt(plan)
            member.plan_before_trial = None
        fleet.server = self._server
        fleet.members = {plan.name: member for member, plan in self._plans.items()}
        fleet.has_served_several |= len(fleet.members) > 1
        for member in self._removed:
            refusal = NotNowError(f"{member.name} is no longer served.", "See /v1/models.")
            fleet.turn_away(member, refusal)
            if member.resident:
                fleet.room.retire(member, "since a reload removed it")
            else:
                member.supervisor.refuse(refusal)
        fleet.room.shrink()

    async def _roll_back(self) -> None:
        fleet = self._fleet
        await self._stop(self._tried, "since the reload failed")
        for member in self._tried:
            if member.plan_before_trial:
                member.supervisor.adopt(member.plan_before_trial)
                member.plan_before_trial = None
            member.supervisor.forget_failed_start()
        for member in self._added:
            member.supervisor.refuse(NotNowError(f"{member.name} is not served: the reload failed."))
        for member in self._before.values():
            member.keep_loaded = member.settings.keep_loaded
        fleet.members, fleet.room.limits = self._before, fleet.server

    async def _load_what_was_loaded(self) -> str:
        """Gives a sentence on how that went."""
        lost = []
        for member in self._were_loaded:
            try:
                if not member.staying or member in self._tried:
                    await self._fleet.load(member)
            except OnebitError as error:
                lost.append(f"{member.name} does not start on it now: {error.message}")
        if lost:
            return " ".join(["onebit went back to the previous plan, but", *lost])
        return "Nothing has changed: onebit went back to the previous plan."
