"""Searching for faster settings: one knob at a time, then a proof of the winner."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from statistics import median
from typing import Any

from onebit.app.bench import SPARE_TOKENS, check_fit
from onebit.app.prepare import make_plan
from onebit.app.subject import need_chat, started
from onebit.app.tune_space import KNOBS, STEPS, Setup, Situation, described, to_save
from onebit.app.verify import verify_setup
from onebit.checks import results
from onebit.checks.ability import measure_ability
from onebit.checks.client import PATIENCE
from onebit.checks.contention import Watch
from onebit.checks.measure import Batch, Lane, Meter
from onebit.checks.recall import DEEP
from onebit.checks.results import Check
from onebit.checks.suite import Progress
from onebit.checks.verdict import gains
from onebit.config import profiles
from onebit.errors import OnebitError
from onebit.planning.facts import Plan

MIN_GAIN = 3.0
"""Percent. Less than this is within the noise of two starts of one setup."""
ROUNDS = 3
_SEARCH_BATCHES = 2
_MOST_PROOFS = 3
_HOPELESS = 0.7
"""A first batch under this share of the leader's speed is not followed by a second."""


@dataclass(frozen=True)
class Request:
    lane: Lane
    budget: float
    knobs: tuple[str, ...] = ()
    save: str | None = None
    force: bool = False


@dataclass(frozen=True)
class Measured:
    setup: Setup
    plan: Plan
    speed: float


@dataclass
class _Tuner:
    request: Request
    progress: Progress
    began: float = field(default_factory=time.monotonic)
    watch: Watch = field(default_factory=Watch)
    seed: int = field(default_factory=lambda: random.randrange(2**31))
    tried: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    able: bool | None = None
    patience: float = PATIENCE

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def run(
        self, setup: Setup, seed: int, batches: int, patience: float = PATIENCE, floor: float = 0
    ) -> list[Batch]:
        """A fresh process each time, so that nothing is left in any cache."""
        with started(setup.stack) as (_, target):
            meter = Meter(replace(target.client, patience=patience), seed)
            meter.warm_up([self.request.lane])
            with self.watch.over(gpu=target.device != "cpu"):
                found = [meter.batch(self.request.lane, 0)]
                if found[0].aggregate >= floor:
                    found += [meter.batch(self.request.lane, repeat) for repeat in range(1, batches)]
            if self.able is None:
                self.able = measure_ability(target.client).able
        return found

    def log(self, setup: Setup, result: str, detail: str = "", speed: float | None = None) -> None:
        label = described(setup.changes) or "the starting point"
        self.tried.append(
            {
                "changes": dict(setup.changes),
                "options": label,
                "result": result,
                "detail": detail,
                "tokens_per_second": speed,
            }
        )
        self.progress(
            f"{label}: {f'{speed:.1f} tok/s' if speed else result}{f'. {detail}' if detail else ''}"
        )

    def attempt(self, setup: Setup, start: Plan, lead: float, seen: set[tuple[str, ...]]) -> Measured | None:
        lane = self.request.lane
        try:
            plan = make_plan(setup.stack)
            check_fit(lane.depth, lane.tokens, plan.ctx_per_slot)
        except OnebitError as error:
            self.log(setup, "refused", error.message)
            return None
        if plan.argv in seen:
            return None
        seen.add(plan.argv)
        try:
            batches = self.run(setup, self.seed, _SEARCH_BATCHES, self.patience, lead * _HOPELESS)
        except OnebitError as error:
            self.log(setup, "failed", error.message)
            return None
        speed = median(batch.aggregate for batch in batches)
        if plan.speculation != start.speculation and plan.speculation and all(b.looping for b in batches):
            self.log(setup, "discarded", "The answers repeat themselves, which flatters a draft.", speed)
            return None
        self.log(setup, "measured", speed=speed)
        return Measured(setup, plan, speed)

    def search(self, setup: Setup, plan: Plan) -> tuple[Measured, list[Measured]]:
        """The starting point, and each setup that took the lead."""
        batches = self.run(setup, self.seed, _SEARCH_BATCHES)
        start = best = Measured(setup, plan, median(batch.aggregate for batch in batches))
        self.log(setup, "measured", speed=start.speed)
        cost, budget = self.elapsed, self.request.budget
        self.patience = 3 * max(batch.seconds for batch in batches) + 30
        # Keep time for the proof: its starts, and verify's long prompt. The search gets at least half.
        proof = 2 * ROUNDS * cost * 0.6 + (min(DEEP, plan.ctx_per_slot) + 2048) / (batches[0].prefill or 1000)
        deadline = max(budget - proof, budget / 2)
        if not self.able:
            self.notes.append(
                "The model writes no sense, so no new speculation was tried: its gain would be false."
            )
        leaders: list[Measured] = []
        seen = {plan.argv}
        steps = [(name, changes) for name, changes in STEPS if name in (self.request.knobs or KNOBS)]
        for place, (_, changes) in enumerate(steps):
            base = best
            for change in changes(Situation(plan, base.plan, self.request.lane.concurrency, bool(self.able))):
                if self.elapsed + (cost if len(seen) > 1 else 0) > (deadline if len(seen) > 1 else budget):
                    self.notes.append(
                        f"The budget ended the search before it finished {', '.join(dict(steps[place:]))}."
                    )
                    return start, leaders
                found = self.attempt(base.setup.changed(change), plan, best.speed, seen)
                if found and found.speed > best.speed * (1 + MIN_GAIN / 100):
                    leaders.append(best := found)
        return start, leaders

    def rematch(self, start: Measured, winner: Measured) -> tuple[list[float], list[float]]:
        """New prompts and new processes, in the order A B B A A B, so that drift favours neither."""
        speeds: tuple[list[float], list[float]] = ([], [])
        for number in range(ROUNDS):
            seed = random.randrange(2**31)
            for arm in (0, 1) if number % 2 == 0 else (1, 0):
                speeds[arm].append(self.run((start, winner)[arm].setup, seed, 1)[0].aggregate)
            self.progress(
                f"Rematch {number + 1} of {ROUNDS}: {speeds[1][-1]:.1f} tok/s against {speeds[0][-1]:.1f}"
            )
        return speeds

    def prove(self, start: Measured, winner: Measured) -> dict[str, Any] | None:
        self.progress(f"Proving {described(winner.setup.changes)}")
        try:
            before, after = self.rematch(start, winner)
            changes = gains(before, after)
            if min(changes) <= 0 or median(changes) <= MIN_GAIN:
                shown = ", ".join(f"{change:+.1f}%" for change in changes)
                self.log(winner.setup, "rejected", f"It did not win the rematch: {shown}.")
                return None
            checks = verify_setup(winner.setup.stack, self.progress)
            # What the winner passes cannot be a regression, so the starting point is asked only the rest.
            doubts = [check.name for check in results.doubtful(checks)]
            earlier = verify_setup(start.setup.stack, self.progress, doubts) if doubts else []
        except OnebitError as error:
            self.log(winner.setup, "rejected", error.message)
            return None
        if lost := results.regressions(earlier, checks):
            self.log(winner.setup, "rejected", f"It does not pass {lost[0].name}: {lost[0].detail}")
            return None
        return {
            "changes": dict(winner.setup.changes),
            "options": described(winner.setup.changes),
            "argv": list(winner.plan.argv),
            "tokens_per_second": median(after),
            "speedup": 1 + median(changes) / 100,
            "rematch": {"start": before, "winner": after},
            "checks": [check.to_json() for check in checks],
            "unverified": _unverified(checks, self.watch),
        }


def _unverified(checks: Sequence[Check], watch: Watch) -> list[str]:
    return [f"{check.name} ({check.result}): {check.detail}" for check in results.doubtful(checks)] + [
        f"speed: {finding}" for finding in watch.findings
    ]


def _save(request: Request, winner: Measured, proof: dict[str, Any]) -> str | None:
    if not request.save:
        return None
    lane = request.lane
    description = (
        f"Tuned on {date.today()} for {lane.workload} at {lane.label}: "
        f"{proof['tokens_per_second']:.1f} tok/s, {proof['speedup']:.2f}x the starting point."
    )
    values = to_save(winner.setup, winner.plan) | {
        "description": description,
        "unverified": proof["unverified"],
    }
    try:
        return str(profiles.save(request.save, values, request.force))
    except (OnebitError, OSError) as error:
        raise OnebitError(
            f"The profile could not be saved: {error}", f"The winning options were {proof['options']}."
        ) from None


def tune(setup: Setup, request: Request, progress: Progress) -> dict[str, Any]:
    if request.save is not None:
        profiles.path_to_save(request.save, request.force)
    plan = make_plan(setup.stack)
    need_chat(plan.mode, "tune")
    check_fit(request.lane.depth, request.lane.tokens, plan.ctx_per_slot, SPARE_TOKENS)
    progress(f"Measuring {plan.name} on {plan.device}: {request.lane.label}")
    tuner = _Tuner(request, progress)
    start, leaders = tuner.search(setup, plan)
    proof = saved = None
    for place, winner in enumerate(leaders[::-1][:_MOST_PROOFS]):
        if place and tuner.elapsed > request.budget:
            break
        if proof := tuner.prove(start, winner):
            saved = _save(request, winner, proof)
            if winner.plan.ctx_per_slot < plan.ctx_per_slot:
                tuner.notes.append(
                    f"A slot now has {winner.plan.ctx_per_slot} tokens of context, not {plan.ctx_per_slot}. "
                    "Tune with --ctx-per-slot to hold it."
                )
            break
    return {
        "improved": proof is not None,
        "profile": saved,
        "winner": proof,
        "start": {"argv": list(plan.argv), "tokens_per_second": start.speed},
        "tried": tuner.tried,
        "notes": tuner.notes,
        "seconds": tuner.elapsed,
        **tuner.watch.to_json(),
    }
