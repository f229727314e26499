"""`onebit qualify`, on stand-in engines whose speed and faults are known."""

import json
import signal
import subprocess
from pathlib import Path

import httpx
import pytest

from onebit.engines import store
from tests import faulty
from tests.cli import ONEBIT, onebit, onebit_json
from tests.serving import serving

STEP = 0.012


@pytest.fixture
def contest(tmp_path, engine, model):
    """Registers the engines `old` and `new`, and gives the arguments that compare them."""

    def register(**behaviour):
        for name, own in (("old", {}), ("new", behaviour)):
            binary = faulty.program(
                tmp_path / name, engine, **{"step": STEP, "record": str(tmp_path / "starts"), **own}
            )
            store.save_engine(store.EngineRecord(name, binary))
        setup = (model, "--device", "cpu", "-np", 2, "--ctx-per-slot", 256)
        return ("qualify", "new", *setup, "--tokens", 24, "--repeats", 2)

    return register


def test_a_better_engine_is_promoted_and_rolled_back(contest, tmp_path):
    outcome = onebit_json(*contest(step=STEP / 8), "--promote")
    assert (outcome["verdict"], outcome["promoted"], store.current_engine("cpu").name) == (
        "better",
        True,
        "new",
    )
    assert json.loads(Path(outcome["report"]).read_text())["rule"]["min_gain"] == 5
    starts = [Path(line.split()[1]).parent.name for line in (tmp_path / "starts").read_text().splitlines()]
    assert starts[-4:] == ["old", "new", "new", "old"]
    onebit("engine", "rollback")
    assert store.current_engine("cpu").name == "old"


@pytest.mark.parametrize(
    ("behaviour", "verdict", "why"),
    [
        ({"step": STEP * 2.5}, "slower", "Down in every repeat"),
        ({"step": 0, "faults": ["leak"]}, "incorrect", "isolation"),
        ({"step": 0, "mebibytes": 200}, "incorrect", "memory"),
        ({"dies": "vk::Queue::submit: ErrorDeviceLost"}, "unavailable", "does not load"),
    ],
)
def test_a_worse_engine_is_not_promoted(contest, behaviour, verdict, why):
    outcome = onebit_json(*contest(**behaviour), "--promote", "--allow-equal", code=1)
    assert (outcome["verdict"], why in outcome["reason"]) == (verdict, True), outcome["reason"]
    assert store.current_engine("cpu").name == "old"
    if verdict == "unavailable":
        assert (outcome["candidate"]["tokens_per_second"], outcome["lanes"]) == (None, [])
        assert outcome["gates"] == {"loads": "fail", "correct": "skip", "fast": "skip"}


def test_an_engine_that_does_not_recover_is_incorrect(contest, tmp_path):
    outcome = onebit_json(*contest(starts_once=str(tmp_path / "fuse")), "--max-restarts", 1, code=1)
    assert (outcome["verdict"], outcome["reason"][:9]) == ("incorrect", "recovery:")


def test_the_same_files_are_no_gain_and_promoted_only_if_that_is_allowed(contest):
    outcome = onebit_json(*contest(), "--min-gain", 0, "--promote", "--allow-equal")
    assert (outcome["verdict"], store.current_engine("cpu").name) == ("no-gain", "new")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_running_server_is_paused_and_restored_on_an_interrupt(contest, engine, model, ending):
    command = [ONEBIT, *map(str, contest()), "--yes"]
    with (
        serving(model, "--llama-server", engine, "--device", "cpu", "-c", 256, "--threads", 1) as server,
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
    ):
        rule = next(line for line in process.stderr if "The rule, recorded in" in line)
        assert json.loads(Path(rule.split()[4].rstrip(":")).read_text())["verdict"] is None
        assert httpx.get(f"{server.url}/health", trust_env=False).status_code == 503
        process.send_signal(ending)
        assert "is back, and has answered" in process.stderr.read()
        assert process.wait() == 130
        assert server.status()["models"][0]["state"] == "ready"


def test_without_consent_a_server_is_left_alone(contest, engine, model, tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text("MemTotal: 16000000 kB\nMemAvailable: 200000 kB\n")
    with serving(model, "--llama-server", engine, "--device", "cpu", "-c", 256, "--threads", 1) as server:
        before = server.status()["models"][0]["engine_pid"]
        assert "--yes" in onebit(*contest(), env={"ONEBIT_SYSROOT": str(tmp_path)}, code=5).stderr
        assert server.status()["models"][0]["engine_pid"] == before


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--min-gain", "nan"], "a percentage"),
        (["--allow-equal"], "Add --promote"),
        (["--engine", "new", "--promote"], "would replace old"),
        (["--target", "concurrent", "-np", 1], "more than one slot"),
    ],
)
def test_bad_usage(contest, args, said):
    assert said in onebit(*contest(), *args, code=2).stderr
