"""`onebit bench`: its sums, its prompts, its reports, and its eye for other load."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from onebit.checks import contention
from onebit.checks.client import Reply
from onebit.checks.measure import Batch, summary
from onebit.config.hashing import sha256_file
from tests import faulty
from tests.cli import onebit, onebit_json

QUICK = ("--depth", 64, "--tokens", 8, "--repeats", 2)


def test_the_sums():
    def reply(first, ended):
        return Reply(
            prompt_tokens=100,
            cached_tokens=0,
            completion_tokens=11,
            started=10,
            first_token=first,
            ended=ended,
        )

    batch = Batch((reply(11, 13), reply(12, 14), reply(18, 20)))
    assert (batch.aggregate, batch.decode, batch.ttft) == (3.3, 5, 2)
    assert batch.prefill == 100  # The third stream waited for a slot.
    assert summary([90, None, 100, 120]) == {"median": 100, "min": 90, "max": 120, "spread": 0.3}


def test_the_real_engine_with_a_draft_and_its_control(engine, model):
    report = onebit_json(
        "bench", model, "--llama-server", engine, "--device", "cpu", "--threads", 1, "-np", 2, "-c", 512,
        "--spec", "ngram", "--workload", "code-edit", "--env", "MY_TOKEN=s3cret", "--depth", 128,
        "--tokens", 32, "--concurrency", 2, "--lanes", "mixed", "--repeats", 1,
    )  # fmt: skip
    cold, cached = report["lanes"]
    for lane in (cold, cached, cold["control"], cached["control"]):
        assert [each["completion_tokens"] for each in lane["samples"][0]["requests"]] == [32, 32]
    assert all(each["cached_tokens"] == 0 for each in cold["samples"][0]["requests"])
    assert all(each["cached_tokens"] > 90 for each in cached["samples"][0]["requests"])
    assert cold["acceptance"] or cached["acceptance"]
    assert cold["control"]["acceptance"] is None
    assert cold["speedup"] == cold["aggregate"]["median"] / cold["control"]["aggregate"]["median"]
    assert report["setup"]["model"]["hashes"] == {str(model): sha256_file(model)}
    for path in report["files"].values():
        text = Path(path).read_text()
        assert all(
            fact in text for fact in (sha256_file(engine), sha256_file(model), "ngram-simple", "kernel")
        )
        assert "s3cret" not in text


@pytest.mark.parametrize("chat_only", [False, True])
def test_lanes_and_that_no_prompt_is_answered_twice(chat_only):
    with faulty.running(chat_only=chat_only) as toy:
        report = onebit_json("bench", "--url", toy.url, "--concurrency", "1,3", *QUICK)
    assert [(lane["concurrency"], lane["sampling"], lane["cache"]) for lane in report["lanes"]] == [
        *((1, "greedy", "cold"), (1, "greedy", "cached"), (1, "sampled", "cold")),
        *((3, "greedy", "cold"), (3, "greedy", "cached"), (3, "sampled", "cold"), (3, "mixed", "cold")),
    ]
    assert all(lane["exact"] and len(lane["samples"]) == 2 for lane in report["lanes"])
    streams = [body for body in toy.requests if body.get("stream")]
    assert (
        len({json.dumps(body.get("prompt") or body["messages"]) for body in streams})
        == len(streams)
        == 4 + 30
    )
    assert sorted(body["temperature"] for body in streams[-3:]) == [0, 0, 0.8]


def test_reports_keep_a_servers_text_as_text_and_are_not_overwritten(tmp_path):
    with faulty.running("short") as toy:
        args = ("bench", "--url", toy.url, *QUICK, "--concurrency", 1, "--output", tmp_path / "out")
        done = onebit(*args, "--markdown")
        assert "bench.json exists" in onebit(*args, code=2).stderr
    assert "did not have the length asked for" in done.stdout
    assert "\n````\nDate" in done.stdout
    page = (tmp_path / "out/bench.html").read_text()
    assert "&lt;b&gt;toy" in page
    assert page.count("<svg") == 4
    assert not any(part in page for part in ("<b>", "<script", "src=", "href="))


def test_a_busy_gpu_contaminates(tmp_path):
    device = tmp_path / "sys/class/drm/card0/device"
    device.mkdir(parents=True)
    for name, value in {"vendor": "0x1002", "device": "0x1586", "gpu_busy_percent": "97"}.items():
        (device / name).write_text(value)
    with faulty.running() as toy:
        args = ("--concurrency", 1, "--lanes", "greedy", "--prompts", "cold")
        report = onebit_json("bench", "--url", toy.url, *QUICK, *args, env={"ONEBIT_SYSROOT": str(tmp_path)})
    assert report["contaminated"]
    assert "97% busy" in Path(report["files"]["html"]).read_text()


@pytest.mark.parametrize(("own", "found"), [(1, True), (50, False)])
def test_only_the_cpu_time_of_others_contaminates(monkeypatch, own, found):
    monkeypatch.setattr(contention, "_busy_seconds", lambda: 50 * time.monotonic())
    monkeypatch.setattr(contention, "_own_seconds", lambda _: own * time.monotonic())
    watch = contention.Watch()
    with watch.over(gpu=False):
        pass
    assert bool(watch.findings) == found


def test_a_childs_cpu_time_is_our_own():
    spin = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True)\ninput()"
    before = contention._own_seconds(contention.Watch()._pids)
    with subprocess.Popen(
        [sys.executable, "-c", spin], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        assert contention._own_seconds(contention.Watch()._pids) - before > 0.25
        child.communicate(b"\n")


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--concurrency", "1,0"], "--concurrency cannot be"),
        (["--depth", ","], "--depth is empty"),
        (["--depth", "8k"], "do not fit a slot of 8192"),
        (["--lanes", "mixed", "--concurrency", 1], "two streams"),
        (["--workload", "poems"], "prose, code-edit"),
    ],
)
def test_bad_usage(args, said):
    with faulty.running() as toy:
        assert said in onebit("bench", "--url", toy.url, *args, code=2).stderr
    assert not toy.requests
