"""Sizing the models of one server so that they stay loaded together. Only what onebit chose is lowered."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from onebit.config.layers import derived
from onebit.config.values import GIB, MIB, show_bytes
from onebit.errors import OnebitError
from onebit.plan.pools import Demand, fill_pools, fit_together, summed
from onebit.plan.purposes import CONVERSING_PURPOSES, NEEDED_CONTEXT
from onebit.plan.values import Notice, Plan, Planner
from onebit.server.spreading import spread_over_gpus

_SettingLimits = Mapping[str, int | str]
_SOURCE = derived("sizing together")
_STEPS: tuple[tuple[str, int], ...] = (
    *(("parallel", slots) for slots in (3, 2, 1)),
    *(("park_ram", mib) for mib in (4096, 2048, 1024, 512, 0)),
    *(("ctx_per_slot", tokens) for tokens in (49152, 32768, 16384, 8192, 4096, 2048)),
    ("spec", 0),
)
"""All models take one step before any takes the next. A draft that nobody asked for goes last: it is small."""
_SPARE_SHARE, _MOST_SPARE = 32, 4 * GIB
"""Of RAM, left for other programs where that can be done."""
_MOST_LOWERED_AGAIN = 8
"""Of the models beside which many others are tried in turn. It keeps the cost linear."""
_NOTHING = Demand(0)


def _size(plan: Plan, setting: str) -> int:
    return {
        "parallel": plan.limits.slots,
        "park_ram": plan.parking.memory_bytes // MIB,
        "ctx_per_slot": plan.limits.ctx_per_slot,
        "spec": bool(plan.speculation),
    }[setting]


class _Model:
    """One model's plan as if it were alone, and the limits that it has been given since."""

    def __init__(self, alone: Plan, planner: Planner) -> None:
        self.alone, self._planner = alone, planner
        self.limits: _SettingLimits = {}
        self._plans: dict[frozenset[object], Plan] = {frozenset(): alone}

    def plan_with(self, limits: _SettingLimits) -> Plan:
        """What was given up is given up for good: a shorter context must not bring slots back."""
        if (key := frozenset(limits.items())) not in self._plans:
            slots = {"parallel": self.alone.limits.slots} if "parallel" in self.alone.own_choices else {}
            self._plans[key] = self.alone
            with suppress(OnebitError):
                self._plans[key] = self._planner(self.alone.stack.over(_SOURCE, **{**slots, **limits}))
        return self._plans[key]

    @property
    def plan(self) -> Plan:
        return self.plan_with(self.limits)

    def lowered(self, setting: str, size: int) -> _SettingLimits | None:
        if setting == "ctx_per_slot":
            size = max(size, NEEDED_CONTEXT[self.alone.purpose])
        if setting not in self.alone.own_choices or _size(self.plan, setting) <= size:
            return None
        return {**self.limits, setting: "none" if setting == "spec" else size}


class _Group:
    """Models that are to stay loaded together. It keeps their sum, so a change costs the same in any group."""

    def __init__(self, models: Sequence[_Model], budget: int | None, beside: Demand) -> None:
        """`beside` is of further models, which stay as they are."""
        self._models, self._budget, self._ram, self._beside = (
            models,
            budget,
            models[0].alone.ram_total,
            beside,
        )
        self._spare = Demand(min((self._ram or 0) // _SPARE_SHARE, _MOST_SPARE))
        self._demand = summed([beside, *(each.plan.memory.demand for each in models)])

    def _excess(self, demand: Demand) -> int:
        pools = fill_pools([demand, self._spare], self._ram)
        over = sum(pool.needed_bytes - (pool.capacity_bytes or 0) for pool in pools if not pool.fits)
        return over + (0 if self._budget is None else max(demand.total - self._budget, 0))

    def _try(self, model: _Model, limits: _SettingLimits, must_help: bool) -> bool:
        old, new = model.plan, model.plan_with(limits)
        demand = summed([self._demand, new.memory.demand], less=old.memory.demand)
        gain = self._excess(self._demand) - self._excess(demand)
        if gain > 0 or (gain == 0 and not must_help):
            model.limits, self._demand = limits, demand
        return model.limits is limits

    def _weights_fit(self) -> bool:
        pools = fill_pools([self._demand], self._ram)
        room = sum(pool.capacity_bytes or pool.needed_bytes for pool in pools)
        return sum(each.alone.memory.parts["weights"] for each in self._models) <= min(
            room, self._budget or room
        )

    def fit(self) -> bool:
        """Lowers as little as will do. If that is not enough, it changes nothing."""
        taken: list[tuple[_Model, str, _SettingLimits]] = []
        largest_first = sorted(self._models, key=lambda each: -each.plan.memory.parts["kv"])
        for setting, size in _STEPS if self._weights_fit() else ():
            for model in largest_first:
                before = model.limits
                lower = self._excess(self._demand) and model.lowered(setting, size)
                if lower and self._try(model, lower, must_help=True):
                    taken.append((model, setting, before))
        fits = fit_together(
            [self._beside, *(each.plan.memory.demand for each in self._models)], self._ram, self._budget
        )
        for model, setting, before in reversed(taken):
            if not fits:
                model.limits = before
            else:  # A later step may have freed so much that this one was not needed.
                back = {key: size for key, size in model.limits.items() if key != setting}
                self._try(
                    model, back | {key: before[key] for key in before if key == setting}, must_help=False
                )
        return fits


def _given_up(model: _Model) -> Iterator[str]:
    was, now = model.alone, model.plan
    if now.limits.slots < was.limits.slots:
        yield f"{was.limits.slots - now.limits.slots} of its {was.limits.slots} slots"
    if "park_ram" in model.limits:
        less = was.parking.memory_bytes - now.parking.memory_bytes
        yield f"{show_bytes(less)} of its {show_bytes(was.parking.memory_bytes)} for parked conversations"
    if now.limits.ctx_per_slot < was.limits.ctx_per_slot:
        yield f"context, from {was.limits.ctx_per_slot} to {now.limits.ctx_per_slot} tokens a slot"
    if was.speculation and not now.speculation:
        yield "its MTP draft"


def _explained(model: _Model) -> Plan:
    if not (given_up := "; ".join(_given_up(model))):
        return model.plan
    plan, where = model.plan, f"the profile {model.plan.profile}" if model.plan.profile else "a profile"
    notice = Notice(
        "sized-together",
        f"So that what is served fits in memory, {plan.name} gives up {given_up}.",
        f"What you set in {where} stays: `parallel`, `park_ram`, `ctx_per_slot`.",
    )
    advice = f"It shares memory with other models. Set `purpose: agent`, or `ctx_per_slot`, in {where}."
    more_context = plan.more_context or (advice if "ctx_per_slot" in model.limits else "")
    return replace(plan, warnings=(*plan.warnings, notice), more_context=more_context)


def size_together(plans: Sequence[Plan], planner: Planner, budget: int | None) -> list[Plan]:
    """Aims at all of the models, else at all profiles, else at each chat model beside the small ones that serve it.

    Whatever else, each is made to fit beside those that are kept loaded, if it can be.
    """
    models = [_Model(plan, planner) for plan in spread_over_gpus(plans, planner)]
    kept = [each for each in models if each.alone.settings.keep_loaded]

    def fit(group: Sequence[_Model], beside: Demand = _NOTHING) -> bool:
        is_alone = len(group) < 2 and budget is None and beside is _NOTHING
        return is_alone or not group or _Group(group, budget, beside).fit()

    def fit_beside(staying: list[_Model], others: Sequence[_Model]) -> list[_Model]:
        """Gives those that stay, and the others that can be loaded beside them."""
        by_size = sorted(staying, key=lambda each: -each.plan.memory.demand.total)
        lowered, rest = by_size[:_MOST_LOWERED_AGAIN], by_size[_MOST_LOWERED_AGAIN:]
        beside, known = summed(each.plan.memory.demand for each in rest) if rest else _NOTHING, set(staying)
        return [*staying, *(each for each in others if each not in known and fit([*lowered, each], beside))]

    if not fit(models) and fit(kept):
        loadable = fit_beside(kept, models)
        wanted = [each for each in loadable if each.alone.profile or each.alone.settings.keep_loaded]
        helpers = [
            each
            for each in wanted
            if each.alone.settings.keep_loaded or each.alone.purpose not in CONVERSING_PURPOSES
        ]
        if not (fit(loadable) or fit(wanted)) and fit(helpers):
            fit_beside(helpers, wanted)
    return [_explained(each) for each in models]
