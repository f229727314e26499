"""Searching for faster settings: one knob at a time, then a proof of the winner."""

import random
from collections.abc import Sequence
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
from onebit.verify.contention import LoadWatch
from onebit.verify.private_server import need_chat
from onebit.verify.probes.recall import DEEP
from onebit.verify.results import Check
from onebit.verify.suite import Progress
from onebit.verify.timing import Lane

MIN_GAIN = 3.0
"""Percent. Less than this is within the noise of two starts of one setup."""
ROUNDS = 3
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
class Measured:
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
        self.progress(
            f"{label}: {f'{speed:.1f} tok/s' if speed else result}{f'. {detail}' if detail else ''}"
        )

    def attempt(self, setup: Variant, start: Plan, lead: float, seen: set[object]) -> Measured | None:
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
        if plan.speculation != start.speculation and plan.speculation and all(b.looping for b in samples):
            self.log(setup, "discarded", "The answers repeat themselves, which flatters a draft.", speed)
            return None
        self.log(setup, "measured", speed=speed)
        return Measured(setup, plan, speed)

    def search(self, setup: Variant, plan: Plan) -> tuple[Measured, list[Measured]]:
        """Gives the starting point, and each setup that took the lead."""
        samples = self.rig.measure(setup.stack, self.work, self.seed, _SEARCH_BATCHES)
        start = best = Measured(setup, plan, median(sample.speed for sample in samples))
        self.log(setup, "measured", speed=start.speed)
        cost, budget = self.rig.elapsed, self.options.budget
        self.answer_timeout = 3 * max(sample.seconds for sample in samples) + 30
        # Keep time for the proof: its starts, and verify's long prompt. The search gets at least half.
        rematch_seconds = 2 * ROUNDS * cost * _SHARE_OF_ONE_BATCH
        verify_tokens = min(DEEP, plan.limits.ctx_per_slot) + _VERIFY_TOKENS
        deadline = max(budget - rematch_seconds - verify_tokens / (samples[0].prefill or 1000), budget / 2)
        knobs = self.options.knobs or KNOBS
        if "speculation" in knobs and not self.rig.model_is_able:
            self.notes.append(
                "The model writes no sense, so no new speculation was tried: its gain would be false."
            )
        leaders: list[Measured] = []
        seen = {_launch(plan)}
        steps = [(name, changes) for name, changes in STEPS if name in knobs]
        for place, (_, changes) in enumerate(steps):
            base = best
            for change in changes(
                SearchState(plan, base.plan, self.work.concurrency, self.rig.model_is_able)
            ):
                # One change is tried even when the proof may then overrun the budget.
                latest_start = deadline - cost if len(seen) > 1 else budget
                if self.rig.elapsed > latest_start:
                    self.notes.append(
                        f"The budget ended the search before it finished {', '.join(dict(steps[place:]))}."
                    )
                    return start, leaders
                found = self.attempt(base.setup.changed(change), plan, best.speed, seen)
                if found and found.speed > best.speed * (1 + MIN_GAIN / 100):
                    leaders.append(best := found)
        return start, leaders

    def rematch(self, start: Measured, winner: Measured) -> tuple[list[float], list[float]]:
        """Measures both on new prompts and processes, in the order A B B A A B, so that drift favours neither."""
        speeds: tuple[list[float], list[float]] = ([], [])
        for number in range(ROUNDS):
            seed = random.randrange(2**31)
            for arm in (0, 1) if number % 2 == 0 else (1, 0):
                (sample,) = self.rig.measure((start, winner)[arm].setup.stack, self.work, seed, 1)
                speeds[arm].append(sample.speed)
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
        return {
            "changes": dict(winner.setup.changes),
            "options": described(winner.setup.changes),
            "argv": winner.plan.shown_argv,
            "tokens_per_second": median(after),
            "speedup": 1 + median(changes) / 100,
            "rematch": {"start": before, "winner": after},
            "checks": [check.to_json() for check in checks],
            "unverified": _unverified(checks, self.rig.watch),
        }


def _unverified(checks: Sequence[Check], watch: LoadWatch) -> list[str]:
    return [f"{check.name} ({check.result}): {check.detail}" for check in results.doubtful(checks)] + [
        f"speed: {finding}" for finding in watch.findings
    ]


def _save(options: TuneOptions, work: Workload, winner: Measured, proof: dict[str, Any]) -> str | None:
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


def tune(setup: Variant, options: TuneOptions, progress: Progress, rig: TuneRig) -> dict[str, Any]:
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
        if place and rig.elapsed > options.budget:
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
