"""Searching for faster settings: one knob at a time, then a proof of the winner."""

import random
from dataclasses import dataclass, field
from datetime import date
from statistics import median
from typing import Any

from onebit.bench.agents import AgentOptions
from onebit.bench.tune.rig import TuneRig, Workload, work_for
from onebit.bench.tune.space import KNOBS, STEPS, SearchState, Variant, described, to_save
from onebit.bench.verdict import gains
from onebit.config import profiles
from onebit.config.devices import device_profile
from onebit.engines.registry import make_plan
from onebit.errors import OnebitError
from onebit.plan.values import Plan
from onebit.verify import results
from onebit.verify.client import ANSWER_SECONDS
from onebit.verify.private_server import need_chat
from onebit.verify.probes.recall import DEEP
from onebit.verify.suite import Progress
from onebit.verify.timing import Lane

_MIN_GAIN = 3.0
"""Percent. Less than this is within the noise of two starts of one setup."""
_ROUNDS = 3
_SEARCH_BATCHES = 2
_MOST_PROOFS = 3
_SHARE_OF_ONE_BATCH = 0.6
"""A start with one batch takes about this share of a start with two."""
_VERIFY_TOKENS = 6000
"""About what verify computes besides its one long prompt."""
_HOPELESS = 0.7
"""A first batch under this share of the leader's speed is not followed by a second."""


@dataclass(frozen=True)
class TuneOptions:
    work: Lane | AgentOptions
    budget: float
    knobs: tuple[str, ...] = ()
    save: str | None = None
    force: bool = False


@dataclass(frozen=True)
class _Measured:
    setup: Variant
    plan: Plan
    speed: float


def _launch(plan: Plan) -> object:
    """Two setups with the same launch need not both be measured."""
    return plan.argv, tuple(plan.env.items())


@dataclass
class _Tuner:
    options: TuneOptions
    work: Workload
    rig: TuneRig
    progress: Progress
    seed: int = field(default_factory=lambda: random.randrange(2**31))
    tried: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    answer_timeout: float = ANSWER_SECONDS

    def log(self, setup: Variant, result: str, detail: str = "", speed: float | None = None) -> None:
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
        outcome = f"{speed:.1f} tok/s" if speed else result
        self.progress(f"{label}: {outcome}. {detail}" if detail else f"{label}: {outcome}")

    def attempt(self, setup: Variant, start: Plan, lead: float, seen: set[object]) -> _Measured | None:
        """Measures a setup. None if it is refused, fails, was measured before, or gives a speed that is false."""
        try:
            plan = make_plan(setup.stack)
            self.work.check_fit(plan)
        except OnebitError as error:
            self.log(setup, "refused", error.message)
            return None
        risky = {rule.id for rule in device_profile(plan.device).rules if rule.verdict}
        risky -= {each.id for each in start.warnings}
        if risk := next((each for each in plan.warnings if each.id in risky), None):
            self.log(setup, "refused", risk.message)
            return None
        if _launch(plan) in seen:
            return None
        seen.add(_launch(plan))
        try:
            samples = self.rig.measure(
                setup.stack, self.work, self.seed, _SEARCH_BATCHES, self.answer_timeout, lead * _HOPELESS
            )
        except OnebitError as error:
            self.log(setup, "failed", error.message)
            return None
        speed = median(sample.speed for sample in samples)
        if plan.speculation != start.speculation and plan.speculation and all(s.looping for s in samples):
            self.log(setup, "discarded", "The answers repeat themselves, which flatters a draft.", speed)
            return None
        self.log(setup, "measured", speed=speed)
        return _Measured(setup, plan, speed)

    def search(self, setup: Variant, plan: Plan) -> tuple[_Measured, list[_Measured]]:
        """Gives the starting point, and each setup that took the lead."""
        samples = self.rig.measure(setup.stack, self.work, self.seed, _SEARCH_BATCHES)
        start = best = _Measured(setup, plan, median(sample.speed for sample in samples))
        self.log(setup, "measured", speed=start.speed)
        cost, budget = self.rig.elapsed, self.options.budget
        self.answer_timeout = 3 * max(sample.seconds for sample in samples) + 30
        # Keep time for the proof: its starts, and verify's long prompt. The search gets at least half.
        rematch_seconds = 2 * _ROUNDS * cost * _SHARE_OF_ONE_BATCH
        verify_tokens = min(DEEP, plan.limits.ctx_per_slot) + _VERIFY_TOKENS
        deadline = max(budget - rematch_seconds - verify_tokens / (samples[0].prefill or 1000), budget / 2)
        knobs = self.options.knobs or KNOBS
        if "speculation" in knobs and not self.rig.model_is_able:
            self.notes.append(
                "The model writes no sense, so no new speculation was tried: its gain would be false."
            )
        leaders: list[_Measured] = []
        seen = {_launch(plan)}
        steps = [(name, changes) for name, changes in STEPS if name in knobs]
        for place, (_, changes) in enumerate(steps):
            base = best
            state = SearchState(plan, base.plan, self.work.concurrency, self.rig.model_is_able)
            for change in changes(state):
                # One change is tried even when the proof may then overrun the budget.
                latest_start = deadline - cost if len(seen) > 1 else budget
                if self.rig.elapsed > latest_start:
                    self.notes.append(
                        f"The budget ended the search before it finished {', '.join(dict(steps[place:]))}."
                    )
                    return start, leaders
                found = self.attempt(base.setup.changed(change), plan, best.speed, seen)
                if found and found.speed > best.speed * (1 + _MIN_GAIN / 100):
                    best = found
                    leaders.append(found)
        return start, leaders

    def rematch(self, start: _Measured, winner: _Measured) -> tuple[list[float], list[float]]:
        """Measures both on new prompts and processes, in the order A B B A A B, so that drift favours neither."""
        before: list[float] = []
        after: list[float] = []
        arms = [(start, before), (winner, after)]
        for number in range(1, _ROUNDS + 1):
            seed = random.randrange(2**31)
            for arm, speeds in arms:
                (sample,) = self.rig.measure(arm.setup.stack, self.work, seed, 1)
                speeds.append(sample.speed)
            arms.reverse()
            self.progress(f"Rematch {number} of {_ROUNDS}: {after[-1]:.1f} tok/s against {before[-1]:.1f}")
        return before, after

    def prove(self, start: _Measured, winner: _Measured) -> dict[str, Any] | None:
        self.progress(f"Proving {described(winner.setup.changes)}")
        try:
            before, after = self.rematch(start, winner)
            changes = gains(before, after)
            if min(changes) <= 0 or median(changes) <= _MIN_GAIN:
                shown = ", ".join(f"{change:+.1f}%" for change in changes)
                self.log(winner.setup, "rejected", f"It did not win the rematch: {shown}.")
                return None
            checks = self.rig.verify(winner.setup.stack, self.progress)
            # What the winner passes cannot be a regression, so the starting point is asked only the rest.
            doubts = [check.name for check in results.doubtful(checks)]
            earlier = self.rig.verify(start.setup.stack, self.progress, doubts) if doubts else []
        except OnebitError as error:
            self.log(winner.setup, "rejected", error.message)
            return None
        if lost := results.regressions(earlier, checks):
            self.log(winner.setup, "rejected", f"It does not pass {lost[0].name}: {lost[0].detail}")
            return None
        unverified = [f"{check.name} ({check.result}): {check.detail}" for check in results.doubtful(checks)]
        return {
            "changes": dict(winner.setup.changes),
            "options": described(winner.setup.changes),
            "argv": winner.plan.shown_argv,
            "tokens_per_second": median(after),
            "speedup": 1 + median(changes) / 100,
            "rematch": {"start": before, "winner": after},
            "checks": [check.to_json() for check in checks],
            "unverified": unverified + [f"speed: {finding}" for finding in self.rig.watch.findings],
        }


def _save(options: TuneOptions, work: Workload, winner: _Measured, proof: dict[str, Any]) -> str | None:
    if not options.save:
        return None
    description = (
        f"Tuned on {date.today()} for {work.label}: "
        f"{proof['tokens_per_second']:.1f} tok/s, {proof['speedup']:.2f}x the starting point."
    )
    values = to_save(winner.setup, winner.plan) | {
        "description": description,
        "unverified": proof["unverified"],
    }
    try:
        return str(profiles.save(options.save, values, options.force))
    except (OnebitError, OSError) as error:
        raise OnebitError(
            f"The profile could not be saved: {error}", f"The winning options were {proof['options']}."
        ) from None


def search_and_prove(
    setup: Variant, options: TuneOptions, progress: Progress, rig: TuneRig
) -> dict[str, Any]:
    if options.save is not None:
        profiles.path_to_save(options.save, options.force)
    plan = make_plan(setup.stack)
    need_chat(plan.mode, "tune")
    work = work_for(options.work, plan)
    progress(f"Measuring {plan.name} on {plan.device}: {work.label}")
    tuner = _Tuner(options, work, rig, progress)
    start, leaders = tuner.search(setup, plan)
    proof = saved = None
    for place, winner in enumerate(leaders[::-1][:_MOST_PROOFS]):
        if place > 0 and rig.elapsed > options.budget:
            break
        if proof := tuner.prove(start, winner):
            saved = _save(options, work, winner, proof)
            before, after = plan.limits.ctx_per_slot, winner.plan.limits.ctx_per_slot
            if after < before:
                tuner.notes.append(
                    f"A slot now has {after} tokens of context, not {before}. "
                    "Tune with --ctx-per-slot to hold it."
                )
            break
    return {
        "improved": proof is not None,
        "profile": saved,
        "winner": proof,
        "start": {"argv": plan.shown_argv, "tokens_per_second": start.speed},
        "tried": tuner.tried,
        "notes": tuner.notes,
        "seconds": rig.elapsed,
        **rig.watch.to_json(),
    }
