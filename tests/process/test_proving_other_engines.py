"""verify, bench and tune on engines that have only the chat route."""

from pathlib import Path

import pytest

from tests.support import lucebox, machines
from tests.support.chat_server import chat_server
from tests.support.planning import call, succeeds
from tests.support.standin import journal

pytestmark = pytest.mark.usefixtures("seeded")
SHORT = ("--depth", 64, "--tokens", 8)


@pytest.fixture
def luce(tmp_path, sysroot):
    """Gives the stand-in, and the options of three lanes with a draft on it."""
    machines.strix_halo(sysroot)
    binary = chat_server(tmp_path / "luce", "luce_server")
    succeeds("engine", "add", "luce", "--kind", "lucebox", "--binary", binary)
    files = (lucebox.target(tmp_path), "--draft", lucebox.draft(tmp_path))
    return binary, (*files, "--engine", "luce", "--profile", "dflash2-concurrent")


@pytest.mark.parametrize(("sampled_verify", "accepted"), [("1", [0.5, 0.5, 0.5]), ("0", [0.5, 0, 1 / 3])])
def test_bench_runs_each_kind_of_lane_on_lucebox_against_its_control(luce, sampled_verify, accepted):
    binary, setup = luce
    lanes = ("--concurrency", 3, "--prompts", "cold", "--repeats", 1)
    report = succeeds("bench", *setup, *SHORT, *lanes, "--env", f"LUCE_SAMPLED_VERIFY={sampled_verify}")
    assert [lane["sampling"] for lane in report["lanes"]] == ["greedy", "sampled", "mixed"]
    assert [lane["acceptance"] for lane in report["lanes"]] == pytest.approx(accepted)
    assert all(lane["exact"] and lane["control"]["exact"] for lane in report["lanes"])
    assert [lane["speedup"] is not None for lane in report["lanes"]] == [rate > 0 for rate in accepted]
    assert ("nothing was drafted" in Path(report["files"]["markdown"]).read_text()) == (0 in accepted)
    with_draft, control = (start["argv"] for start in journal(binary, "start"))
    assert ("--draft" in with_draft, "--draft" in control) == (True, False)
    for flag in ("--max-concurrency", "--max-ctx", "--kv-pool-tokens"):
        assert with_draft[with_draft.index(flag) + 1] == control[control.index(flag) + 1]


def test_verify_on_lucebox_compares_the_draft_and_skips_what_it_cannot_see(luce):
    code, report = call("verify", *luce[1])
    checks = report["checks"]
    results = {check["name"]: check["result"] for check in checks}
    # Scaling is judged by the clock, which says nothing about a stand-in. It alone may fail.
    assert [each for each in checks if each["result"] == "fail" and each["name"] != "gpu-scaling"] == []
    assert code == (results["gpu-scaling"] == "fail")
    assert {results[name] for name in ("isolation", "instructions", "draft-greedy", "stability")} == {"pass"}
    assert results["gpu-offload"] == "skip"


def test_tune_tries_only_what_a_server_of_another_kind_can_change(tmp_path, tiny):
    command = f"{chat_server(tmp_path / 'chat')} serve --model {{model}} --host {{host}} --port {{port}}"
    succeeds("engine", "add", "other", "--kind", "openai", "--command", command)
    knobs = "speculation,placement,kv,flash-attn,batch,threads"
    outcome = succeeds("tune", tiny, "--engine", "other", "-np", 2, *SHORT, "--search", knobs)
    assert {each["result"] for each in outcome["tried"][1:]} <= {"refused"}
