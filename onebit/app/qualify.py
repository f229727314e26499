"""Judging a candidate engine against the current one, through three gates: loads, correct, fast."""

import os
import random
import signal
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from onebit.app.bench import LEAST_DEPTH, SPARE_TOKENS, check_fit
from onebit.app.prepare import make_plan
from onebit.app.provenance import describe_engine, describe_setup, new_report_folder
from onebit.app.qualify_pause import Confirm, machine_to_ourselves, real_answer
from onebit.app.subject import held, need_chat, started
from onebit.app.trial import Trial
from onebit.app.verify import verify_setup
from onebit.checks import results
from onebit.checks.client import Prompt, ServerError
from onebit.checks.contention import Watch
from onebit.checks.measure import Lane, Meter
from onebit.checks.results import Check
from onebit.checks.suite import Progress
from onebit.checks.target import Target
from onebit.checks.verdict import Rule, Verdict, gains, judge
from onebit.config.files import write_record
from onebit.config.layers import Stack
from onebit.config.values import MIB, show_bytes
from onebit.engines import store
from onebit.errors import NotNowError, OnebitError, UsageError
from onebit.host.machine import read_machine
from onebit.planning.facts import Plan

_SHALLOW, _DEEP = 256, 2048
_MEMORY_NOISE = 128 * MIB
_RECOVERY_SECONDS = 120


@dataclass(frozen=True)
class Request:
    candidate: str
    rule: Rule = field(default_factory=Rule)
    repeats: int = 3
    tokens: int = 128
    depth: int | None = None
    promote: bool = False
    allow_equal: bool = False


@dataclass
class _Arm:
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


def _lanes(request: Request, plan: Plan) -> dict[str, Lane]:
    room = max(plan.ctx_per_slot - request.tokens - SPARE_TOKENS, LEAST_DEPTH)
    deep = request.depth or min(_DEEP, room)
    check_fit(deep, request.tokens, plan.ctx_per_slot)
    one = Lane(1, min(_SHALLOW, max(deep // 2, LEAST_DEPTH)), request.tokens)
    lanes = {"": one, "-deep": replace(one, depth=deep)}
    if plan.slots > 1:
        lanes["concurrent"] = replace(one, concurrency=plan.slots)
    elif request.rule.targets == ("concurrent",):
        raise UsageError("The concurrent lane needs more than one slot.", "Add --parallel 4.")
    return lanes


def _gpu_memory() -> int:
    return sum(gpu.memory_used for gpu in read_machine().gpus)


def _recovery(running: Trial, target: Target) -> Check:
    """A client hangs up in mid-answer, and then the engine is killed."""
    client = target.client
    try:
        with closing(
            client.events(*client.request(Prompt("Once upon a time"), target.room(64, 32)))
        ) as events:
            next(events, None)
        real_answer(client, "chat")
    except ServerError as error:
        return Check("fail", f"After a client hung up, the next request failed: {error.message}")
    killed = running.status()["engine_pid"]
    with suppress(psutil.Error):
        if any(child.pid == killed for child in psutil.Process(running.instance.pid).children()):
            os.kill(killed, signal.SIGKILL)
    deadline, problem = time.monotonic() + _RECOVERY_SECONDS, "it was not replaced"
    with suppress(OnebitError):  # A server that has given up on its engine ends, and has no status.
        while time.monotonic() < deadline and (status := running.status())["state"] != "failed":
            if status["engine_pid"] not in (None, killed):
                try:
                    real_answer(client, "chat")
                    return Check(
                        "pass", "It answers after a hang-up, and again after being killed and replaced."
                    )
                except ServerError as error:
                    problem = error.message
            time.sleep(0.2)
    return Check("fail", f"It did not answer again after being killed: {problem}")


@dataclass
class _Contest:
    request: Request
    lanes: dict[str, Lane]
    baseline: _Arm
    candidate: _Arm
    progress: Progress
    watch: Watch = field(default_factory=Watch)
    gates: dict[str, str] = field(default_factory=lambda: dict.fromkeys(("loads", "correct", "fast"), "skip"))

    def _loads(self, arm: _Arm) -> None:
        with started(arm.stack) as (running, target):
            real_answer(target.client, "chat")
            arm.setup = describe_setup(target, ours=True)
            arm.checks = [_recovery(running, target).named("recovery")]

    def _measure(self, arm: _Arm, seed: int) -> None:
        before = _gpu_memory()
        with started(arm.stack) as (running, target):
            meter = Meter(target.client, seed)
            meter.warm_up(list(self.lanes.values()))
            with self.watch.over(gpu=target.device != "cpu"):
                batches = {name: meter.batch(lane, 0) for name, lane in self.lanes.items()}
            with suppress(psutil.Error, TypeError):
                host = psutil.Process(int(running.status()["engine_pid"])).memory_info().rss
                arm.memory.append(host + (0 if target.device == "cpu" else max(_gpu_memory() - before, 0)))
        for name, batch in batches.items():
            arm.samples.append({"lane": self.lanes[name].label, "seed": seed, **batch.to_json()})
            figures = (
                {name: batch.aggregate}
                if name == "concurrent"
                else {f"prefill{name}": batch.prefill, f"decode{name}": batch.decode}
            )
            for lane, speed in figures.items():
                if speed:
                    arm.speeds.setdefault(lane, []).append(speed)

    def _load_gate(self) -> tuple[Verdict, str] | None:
        self.progress("Gate 1 of 3: does it load?")
        try:
            self._loads(self.candidate)
        except OnebitError as error:
            if isinstance(error, NotNowError):  # If the machine is at fault, this raises too.
                self._loads(self.baseline)
            return "unavailable", f"The candidate does not load: {error.message}"
        return None

    def _correctness_gate(self) -> tuple[Verdict, str] | None:
        self.progress("Gate 2 of 3: is it correct?")
        try:
            self.candidate.checks += verify_setup(self.candidate.stack, self.progress)
        except OnebitError as error:
            return "incorrect", f"The candidate loaded once, and then failed: {error.message}"
        # What the candidate passes cannot be a regression, so the baseline is asked only the rest.
        doubts = [check.name for check in results.doubtful(self.candidate.checks)]
        if "recovery" in doubts:
            self._loads(self.baseline)
        if set(doubts) - {"recovery"}:
            self.baseline.checks += verify_setup(self.baseline.stack, self.progress, doubts)
        if lost := results.regressions(self.baseline.checks, self.candidate.checks):
            return "incorrect", " ".join(f"{check.name}: {check.detail}" for check in lost)
        return None

    def _speed_gate(self) -> tuple[Verdict, str]:
        arms, rule, repeats = (self.baseline, self.candidate), self.request.rule, self.request.repeats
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
        whole = [{lane: found for lane, found in arm.speeds.items() if len(found) == repeats} for arm in arms]
        return judge(rule, whole[0], whole[1], identical=same, busy=bool(self.watch.findings))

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


def _check_promotion(request: Request, plan: Plan, record: store.EngineRecord) -> None:
    if request.allow_equal and not request.promote:
        raise UsageError("--allow-equal only widens --promote.", "Add --promote.")
    if plan.device not in record.devices:
        raise UsageError(
            f"Engine {record.name} serves {', '.join(record.devices)}, and this setup runs on {plan.device}.",
            f"Add --device {record.devices[0]}.",
        )
    current = store.current_engine(plan.device)
    if request.promote and current and Path(plan.facts.engine.path).resolve() != current.binary.resolve():
        raise UsageError(
            f"--promote would replace {current.name}, but this setup names another engine as the baseline.",
            f"Add --engine {current.name}, or leave out --promote.",
        )


def qualify(stack: Stack, request: Request, confirm: Confirm, progress: Progress) -> dict[str, Any]:
    record = store.get_engine(request.candidate)
    plan = make_plan(stack)
    need_chat(plan.mode, "qualify")
    _check_promotion(request, plan, record)
    lanes, fixed = _lanes(request, plan), held(stack, plan)
    baseline = _Arm(fixed, describe_engine(Path(plan.facts.engine.path)) | {"name": plan.facts.engine.name})
    candidate = _Arm(
        fixed.over("qualify", engine=record.name), describe_engine(record.binary) | {"name": record.name}
    )
    contest = _Contest(request, lanes, baseline, candidate, progress)

    with machine_to_ourselves(plan, confirm, progress) as paused:
        path = new_report_folder("qualify") / "qualify.json"
        outcome: dict[str, Any] = {
            "verdict": None,
            "rule": request.rule.to_json(),
            "repeats": request.repeats,
            "report": str(path),
        }
        write_record(path, outcome | {"baseline": baseline.to_json(), "candidate": candidate.to_json()})
        progress(f"The rule, recorded in {path}: {request.rule}")
        verdict, why = contest.run()
        outcome |= {
            "verdict": verdict,
            "reason": why,
            "gates": contest.gates,
            "lanes": contest.comparison(),
            "promoted": False,
            "paused": paused,
            **contest.watch.to_json(),
            "baseline": baseline.to_json(),
            "candidate": candidate.to_json(),
        }
        write_record(path, outcome)
    if request.promote and (verdict == "better" or (verdict == "no-gain" and request.allow_equal)):
        store.use_engine(record.name, plan.device)
        outcome["promoted"] = True
        write_record(path, outcome)
    return outcome
