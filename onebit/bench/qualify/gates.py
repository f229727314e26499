"""Judging a candidate engine against the current one, through three gates: loads, correct, fast."""

import random
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

from onebit.bench.lanes import LEAST_DEPTH, SPARE_TOKENS, check_fit
from onebit.bench.long_prompt import BesideLongPrompt
from onebit.bench.provenance import describe_engine
from onebit.bench.qualify.pause import Confirm, other_servers_paused
from onebit.bench.qualify.rig import QualifyRig
from onebit.bench.report_files import new_report_folder
from onebit.bench.verdict import SpeedRule, Verdict, gains, judge
from onebit.builds import store
from onebit.config.files import write_record
from onebit.config.layers import Stack, derived
from onebit.config.values import MIB, show_bytes
from onebit.engines.registry import make_plan
from onebit.errors import NotNowError, OnebitError, UsageError
from onebit.plan.values import Plan
from onebit.verify import results
from onebit.verify.private_server import need_chat, with_sizes_fixed
from onebit.verify.results import Check
from onebit.verify.suite import Progress
from onebit.verify.timing import Batch, Lane

_SHALLOW, _DEEP = 256, 2048
_MEMORY_NOISE = 128 * MIB
_SHORTEST_WAIT = 0.001


@dataclass(frozen=True)
class QualifyOptions:
    candidate: str
    rule: SpeedRule = field(default_factory=SpeedRule)
    repeats: int = 3
    tokens: int = 128
    depth: int | None = None
    promote: bool = False
    allow_equal: bool = False


@dataclass
class _Arm:
    """The baseline or the candidate, and what has been found of it."""

    stack: Stack
    engine: dict[str, Any]
    checks: list[Check] = field(default_factory=list)
    speeds: dict[str, list[float]] = field(default_factory=dict)
    memory: list[int] = field(default_factory=list)
    samples: list[dict[str, Any]] = field(default_factory=list)
    setup: dict[str, Any] | None = None

    def to_json(self) -> dict[str, Any]:
        """An engine that was not measured has no figure, which is not a figure of zero."""
        return {
            "engine": self.engine,
            "setup": self.setup,
            "checks": [check.to_json() for check in self.checks],
            "tokens_per_second": self.speeds or None,
            "memory_bytes": int(median(self.memory)) if self.memory else None,
            "samples": self.samples,
        }


def _lanes(options: QualifyOptions, plan: Plan) -> dict[str, Lane]:
    room = max(plan.limits.ctx_per_slot - options.tokens - SPARE_TOKENS, LEAST_DEPTH)
    deep = options.depth or min(_DEEP, room)
    check_fit(deep, options.tokens, plan.limits.ctx_per_slot)
    one = Lane(1, min(_SHALLOW, max(deep // 2, LEAST_DEPTH)), options.tokens)
    lanes = {"shallow": one, "deep": replace(one, depth=deep)}
    if plan.limits.slots > 1:
        lanes["concurrent"] = replace(one, concurrency=plan.limits.slots)
    if plan.limits.slots > 2:
        lanes["gaps"] = replace(one, concurrency=2, slots=(0, 2))
    of_one_slot = {"prefill", "prefill-deep", "decode", "decode-deep"}
    if plan.limits.slots == 1 and not of_one_slot.intersection(options.rule.targets):
        raise UsageError(f"The {options.rule.targets[0]} lane needs more than one slot.", "Add --parallel 4.")
    return lanes


def _speeds(name: str, batch: Batch) -> dict[str, float | None]:
    if name in ("concurrent", "gaps"):
        return {name: batch.aggregate}
    suffix = "-deep" if name == "deep" else ""
    return {f"prefill{suffix}": batch.prefill, f"decode{suffix}": batch.decode}


def _shared_speeds(found: BesideLongPrompt, max_pause: float) -> dict[str, float | None]:
    """As tokens a second, like the other lanes. Waits within --max-pause are all as good."""
    return {
        "first-token-shared": 1 / max(found.first_token, max_pause),
        "slowest-token-shared": 1 / max(found.longest_pause, max_pause),
        "prefill-shared": found.tokens / found.shared,
    }


@dataclass
class _Contest:
    """A gate gives a verdict and its reason if the candidate stops there, and None if it passes."""

    options: QualifyOptions
    lanes: dict[str, Lane]
    baseline: _Arm
    candidate: _Arm
    progress: Progress
    rig: QualifyRig
    gates: dict[str, str] = field(default_factory=lambda: dict.fromkeys(("loads", "correct", "fast"), "skip"))

    def _load(self, arm: _Arm) -> None:
        arm.setup, recovery = self.rig.load(arm.stack)
        arm.checks = [recovery]

    def _measure(self, arm: _Arm, seed: int) -> None:
        timing = self.rig.time(arm.stack, self.lanes, seed)
        if timing.memory_bytes is not None:
            arm.memory.append(timing.memory_bytes)
        speeds: dict[str, float | None] = {}
        for name, batch in timing.batches.items():
            arm.samples.append({"lane": self.lanes[name].label, "seed": seed, **batch.to_json()})
            speeds |= _speeds(name, batch)
        if shared := timing.beside_long_prompt:
            arm.samples.append({"lane": "beside a long prompt", "seed": seed, **asdict(shared)})
            speeds |= _shared_speeds(shared, arm.stack.settings.max_pause or _SHORTEST_WAIT)
        for lane, speed in speeds.items():
            if speed:
                arm.speeds.setdefault(lane, []).append(speed)

    def _load_gate(self) -> tuple[Verdict, str] | None:
        self.progress("Gate 1 of 3: does it load?")
        try:
            self._load(self.candidate)
        except OnebitError as error:
            if isinstance(error, NotNowError):  # If the machine is at fault, this raises too.
                self._load(self.baseline)
            return "unavailable", f"The candidate does not load: {error.message}"
        return None

    def _correctness_gate(self) -> tuple[Verdict, str] | None:
        self.progress("Gate 2 of 3: is it correct?")
        try:
            self.candidate.checks += self.rig.verify(self.candidate.stack, self.progress)
        except OnebitError as error:
            return "incorrect", f"The candidate loaded once, and then failed: {error.message}"
        # What the candidate passes cannot be a regression, so the baseline is asked only the rest.
        doubts = [check.name for check in results.doubtful(self.candidate.checks)]
        if "recovery" in doubts:
            self._load(self.baseline)
        if set(doubts) - {"recovery"}:
            self.baseline.checks += self.rig.verify(self.baseline.stack, self.progress, doubts)
        if lost := results.regressions(self.baseline.checks, self.candidate.checks):
            return "incorrect", " ".join(f"{check.name}: {check.detail}" for check in lost)
        return None

    def _speed_gate(self) -> tuple[Verdict, str]:
        arms, rule, repeats = (self.baseline, self.candidate), self.options.rule, self.options.repeats
        for number in range(repeats):
            self.progress(f"Gate 3 of 3: is it fast? Repeat {number + 1} of {repeats}")
            seed = random.randrange(2**31)
            for arm in arms if number % 2 == 0 else arms[::-1]:
                try:
                    self._measure(arm, seed)
                except OnebitError as error:
                    if arm is self.baseline:
                        raise
                    return "incorrect", f"The candidate failed while it was measured: {error.message}"
        old, new = (median(arm.memory) if arm.memory else None for arm in arms)
        hashes = [sorted(map(str, arm.engine["hashes"].values())) for arm in arms]
        same = hashes[0] == hashes[1]
        if not same and old and new and new > old * (1 + rule.max_memory_growth / 100) + _MEMORY_NOISE:
            return "incorrect", f"memory: it uses {show_bytes(new)}, against {show_bytes(old)}."
        complete = [
            {lane: found for lane, found in arm.speeds.items() if len(found) == repeats} for arm in arms
        ]
        return judge(rule, *complete, identical=same, busy=bool(self.rig.watch.findings))

    def run(self) -> tuple[Verdict, str]:
        gates = {"loads": self._load_gate, "correct": self._correctness_gate}
        try:
            for name, gate in gates.items():
                ended = gate()
                self.gates[name] = "fail" if ended else "pass"
                if ended:
                    return ended
            verdict, why = self._speed_gate()
        except NotNowError:
            raise
        except OnebitError as error:
            return "inconclusive", f"The baseline fails, so there is nothing to compare with: {error.message}"
        self.gates["fast"] = "pass" if verdict in ("better", "no-gain") else "fail"
        if not results.judged_answers([each for each in self.candidate.checks if each.name != "recovery"]):
            self.gates["correct"] = "skip"
            why += " No answer could be judged, so it cannot be promoted. Use a stronger model."
        return verdict, why

    def comparison(self) -> list[dict[str, Any]]:
        rows = []
        for lane, old in self.baseline.speeds.items():
            if len(new := self.candidate.speeds.get(lane, [])) == len(old):
                changes = gains(old, new)
                rows.append(
                    {
                        "lane": lane,
                        "baseline": median(old),
                        "candidate": median(new),
                        "gain_percent": median(changes),
                        "gains_percent": changes,
                    }
                )
        return rows


def _check_promotion(options: QualifyOptions, plan: Plan, record: store.EngineRecord) -> None:
    if options.allow_equal and not options.promote:
        raise UsageError("--allow-equal only widens --promote.", "Add --promote.")
    if options.promote:
        store.check_can_be_current(record)
    if not record.devices:
        raise UsageError(
            f"Engine {record.name} chooses its own device, so qualify cannot hold it to this setup.",
            f"Run `onebit verify` and `onebit bench` with `--engine {record.name}`.",
        )
    if plan.device not in record.devices:
        raise UsageError(
            f"Engine {record.name} serves {', '.join(record.devices)}, and this setup runs on {plan.device}.",
            f"Add --device {record.devices[0]}.",
        )
    current = store.current_engine(plan.device)
    if options.promote and current and Path(plan.engine.path).resolve() != current.binary.resolve():
        raise UsageError(
            f"--promote would replace {current.name}, but this setup names another engine as the baseline.",
            f"Add --engine {current.name}, or leave out --promote.",
        )


def qualify(
    stack: Stack, options: QualifyOptions, confirm: Confirm, progress: Progress, rig: QualifyRig
) -> dict[str, Any]:
    record = store.get_engine(options.candidate)
    plan = make_plan(stack)
    need_chat(plan.mode, "qualify")
    _check_promotion(options, plan, record)
    lanes, fixed = _lanes(options, plan), with_sizes_fixed(stack, plan)
    if not plan.speculation:  # The candidate might use the model's MTP head unasked.
        fixed = fixed.over(derived("qualify"), spec="none")
    elif plan.speculation == "draft-mtp" and fixed.settings.spec == "auto":
        fixed = fixed.over(derived("qualify"), spec="mtp")
    baseline = _Arm(fixed, describe_engine(Path(plan.engine.path)) | {"name": plan.engine.name})
    candidate = _Arm(
        fixed.over(derived("qualify"), engine=record.name),
        describe_engine(record.binary) | {"name": record.name},
    )
    contest = _Contest(options, lanes, baseline, candidate, progress, rig)

    with other_servers_paused(plan, confirm, progress) as paused:
        path = new_report_folder("qualify") / "qualify.json"
        outcome: dict[str, Any] = {
            "verdict": None,
            "rule": options.rule.to_json(),
            "repeats": options.repeats,
            "report": str(path),
        }
        write_record(path, outcome | {"baseline": baseline.to_json(), "candidate": candidate.to_json()})
        progress(f"The rule, recorded in {path}: {options.rule}")
        verdict, why = contest.run()
        outcome |= {
            "verdict": verdict,
            "reason": why,
            "gates": contest.gates,
            "lanes": contest.comparison(),
            "promoted": False,
            "paused": paused,
            **rig.watch.to_json(),
            "baseline": baseline.to_json(),
            "candidate": candidate.to_json(),
        }
        write_record(path, outcome)
    fast_enough = verdict == "better" or (verdict == "no-gain" and options.allow_equal)
    if options.promote and fast_enough and contest.gates["correct"] == "pass":
        store.use_engine(record.name, plan.device)
        outcome["promoted"] = True
        write_record(path, outcome)
    return outcome
