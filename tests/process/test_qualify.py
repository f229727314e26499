"""`onebit qualify`: its gates on given results, and its handling of processes on stand-ins."""

import json
import signal
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from onebit.bench.contention import LoadWatch
from onebit.bench.qualify.gates import QualifyOptions, qualify
from onebit.bench.qualify.rig import QualifyRig, Timing
from onebit.bench.verdict import SpeedRule
from onebit.builds import store
from onebit.config.layers import Stack, derived
from onebit.config.values import MIB
from onebit.engines.generation import Generation
from onebit.errors import EngineError, UsageError
from onebit.verify.results import Check
from onebit.verify.timing import Batch
from tests.support import faulty, machines
from tests.support.cli import ONEBIT
from tests.support.planning import call, refusal
from tests.support.serving import serving

SMALL = ("--device", "cpu", "-np", 2, "--ctx-per-slot", 256)


@dataclass
class Given:
    """What one engine will show."""

    speed: float = 100
    mebibytes: int = 1000
    fails: tuple = ()
    """The names of checks, or `load` or `timing`."""
    skips: tuple = ()

    def check(self, name):
        result = "fail" if name in self.fails else "skip" if name in self.skips else "pass"
        return Check(result, "As given.", name=name)


@dataclass
class GivenResults:
    new: Given
    old: Given = field(default_factory=Given)
    watch: LoadWatch = field(default_factory=LoadWatch)
    timed: list = field(default_factory=list)

    def _engine(self, stack, step=None):
        engine = self.new if stack.settings.engine == "new" else self.old
        if step in engine.fails:
            raise EngineError("The GPU is lost.", "")
        return engine

    def load(self, stack):
        return {}, self._engine(stack, "load").check("recovery")

    def verify(self, stack, progress, only=None):
        return [self._engine(stack).check("isolation")]

    def time(self, stack, lanes, seed):
        engine = self._engine(stack, "timing")
        self.timed.append(stack.settings.engine or "old")
        answer = Generation(
            prompt_tokens=100, completion_tokens=11, first_token=100 / engine.speed, ended=200 / engine.speed
        )
        return Timing(dict.fromkeys(lanes, Batch(((answer,),))), engine.mebibytes * MIB)


@pytest.fixture
def engines(tmp_path):
    store.save_engine(store.EngineRecord("old", faulty.program(tmp_path / "old")))
    store.save_engine(store.EngineRecord("new", faulty.program(tmp_path / "new", step=0)))


@pytest.fixture
def stack(tiny):
    return Stack(()).over(derived("test"), model=str(tiny), device="cpu", parallel=2, ctx_per_slot=512)


@pytest.fixture
def contest(engines, stack):
    def run(rig, candidate="new", **options):
        return qualify(stack, QualifyOptions(candidate, promote=True, **options), bool, print, rig)

    return run


def current():
    return store.current_engine("cpu").name


def test_a_better_engine_is_promoted_and_rolled_back(contest):
    outcome = contest(rig := GivenResults(Given(speed=110)))
    assert (outcome["verdict"], outcome["promoted"], current()) == ("better", True, "new")
    assert [lane["gain_percent"] for lane in outcome["lanes"]] == [10] * 5
    assert json.loads(Path(outcome["report"]).read_text())["rule"]["min_gain"] == 5
    assert rig.timed == ["old", "new", "new", "old", "old", "new"]
    call("engine", "rollback")
    assert current() == "old"


@pytest.mark.parametrize(
    ("rig", "verdict", "why"),
    [
        (GivenResults(Given(speed=97)), "slower", "Down in every repeat"),
        (GivenResults(Given(200, fails=("isolation",))), "incorrect", "isolation"),
        (GivenResults(Given(200, fails=("recovery",))), "incorrect", "recovery"),
        (GivenResults(Given(200, fails=("timing",))), "incorrect", "while it was measured"),
        (GivenResults(Given(200, mebibytes=1229)), "incorrect", "memory"),
        (GivenResults(Given(200), Given(fails=("timing",))), "inconclusive", "The baseline fails"),
        (GivenResults(Given(110), watch=LoadWatch(foreign_cores=1000)), "inconclusive", "busy"),
    ],
)
def test_an_engine_that_is_not_shown_to_be_as_good_is_not_promoted(contest, rig, verdict, why):
    outcome = contest(rig, allow_equal=True)
    assert (outcome["verdict"], why in outcome["reason"], current()) == (verdict, True, "old"), outcome[
        "reason"
    ]


def test_a_fault_that_the_baseline_has_too_is_no_regression(contest):
    assert contest(GivenResults(Given(200, fails=("isolation",)), Given(fails=("isolation",))))["promoted"]


def test_a_faster_engine_whose_answers_could_not_be_judged_is_not_promoted(contest):
    outcome = contest(GivenResults(Given(200, skips=("isolation",)), Given(skips=("isolation",))))
    assert (outcome["verdict"], outcome["promoted"], current()) == ("better", False, "old")
    assert outcome["gates"]["correct"] == "skip"
    assert "No answer could be judged" in outcome["reason"]


def test_an_engine_that_does_not_load_has_no_figures(contest):
    outcome = contest(GivenResults(Given(fails=("load",))))
    assert (outcome["verdict"], outcome["candidate"]["tokens_per_second"], outcome["lanes"]) == (
        "unavailable",
        None,
        [],
    )
    assert outcome["gates"] == {"loads": "fail", "correct": "skip", "fast": "skip"}


@pytest.mark.parametrize(("allow_equal", "winner"), [(False, "old"), (True, "new")])
def test_the_same_files_are_no_gain_and_promoted_only_if_that_is_allowed(
    contest, tmp_path, allow_equal, winner
):
    faulty.program(tmp_path / "new")
    outcome = contest(GivenResults(Given(speed=200)), rule=SpeedRule(min_gain=0), allow_equal=allow_equal)
    assert (outcome["verdict"], current()) == ("no-gain", winner)


def test_an_engine_that_does_not_start_again_fails_recovery(stack, tmp_path):
    toy = faulty.program(tmp_path / "toy", starts_once=str(tmp_path / "fuse"))
    _, recovery = QualifyRig().load(stack.over(derived("test"), llama_server=str(toy), max_restarts=1))
    assert (recovery.result, "after being killed" in recovery.detail) == ("fail", True)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_running_server_is_paused_and_restored_on_an_interrupt(engines, tiny, ending):
    """With so many repeats, it is still at work however late the signal comes."""
    command = [ONEBIT, *map(str, ("qualify", "new", tiny, *SMALL, "--yes", "--repeats", 100))]
    with (
        serving(tiny, *SMALL) as server,
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
    ):
        rule = next(line for line in process.stderr if "The rule, recorded in" in line)
        assert json.loads(Path(rule.split()[4].rstrip(":")).read_text())["verdict"] is None
        assert server.http.get("/health").status_code == 503
        process.send_signal(ending)
        assert "is back, and has answered" in process.stderr.read()
        assert process.wait() == 130
        assert server.model()["state"] == "ready"


def test_without_consent_a_server_is_left_alone(engines, tiny, sysroot):
    machines.set_memory(sysroot, 16)
    with serving(tiny, *SMALL) as server:
        before = server.model()["engine_pid"]
        machines.set_memory(sysroot, 16, available=0.1)
        assert "--yes" in refusal(5, "new", tiny, *SMALL, command="qualify")
        assert server.model()["engine_pid"] == before


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--min-gain", "nan"], "a percentage"),
        (["--allow-equal"], "Add --promote"),
        (["--engine", "new", "--promote"], "would replace old"),
        (["--target", "concurrent", "-np", 1], "more than one slot"),
    ],
)
def test_bad_usage(engines, tiny, args, said):
    assert said in refusal(2, "new", tiny, *SMALL, *args, command="qualify")


def test_a_server_that_chooses_its_own_device_is_refused(engines, tiny):
    assert call("engine", "add", "other", "--kind", "openai", "--command", "sh {port}")[0] == 0
    assert "onebit bench" in refusal(2, "other", tiny, *SMALL, command="qualify")


def test_an_engine_that_can_never_be_current_is_refused_promotion_before_the_gates(contest, tmp_path):
    store.save_engine(store.EngineRecord("luce", faulty.program(tmp_path / "luce"), kind="lucebox"))
    with pytest.raises(UsageError, match="cannot be a device's current engine"):
        contest(rig := GivenResults(Given()), "luce")
    assert not rig.timed
