"""`onebit bench`: its lanes, its prompts, its reports, and its eye for other load."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from onebit.bench import contention
from onebit.bench.lanes import LaneOptions
from onebit.bench.run import bench_running
from onebit.verify.client import connect
from onebit.verify.target import discover
from tests.support import faulty
from tests.support.cli import onebit
from tests.support.planning import refusal, succeeds

QUICK = ("--depth", 64, "--tokens", 8, "--repeats", 2)


@pytest.fixture(autouse=True)
def _no_wait_for_the_kernels_counters(monkeypatch):
    monkeypatch.setattr(contention, "_LEAST_SECONDS", 0)


def bench(*args):
    return succeeds("bench", *args)


@pytest.mark.parametrize("chat_only", [False, True])
def test_lanes_and_that_no_prompt_is_answered_twice(chat_only):
    with faulty.running(chat_only=chat_only) as toy:
        report = bench("--url", toy.url, "--concurrency", "1,3", *QUICK)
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
        assert "bench.json exists" in refusal(2, *args[1:], command="bench")
    assert "did not have the length asked for" in done.stdout
    assert "\n````\nDate" in done.stdout
    page = (tmp_path / "out/bench.html").read_text()
    assert "&lt;b&gt;toy" in page
    assert page.count("<figure") == 4
    assert not any(part in page for part in ("<b>", "<script", "src=", "href="))


def test_a_busy_gpu_contaminates(sysroot):
    device = sysroot / "sys/class/drm/card0/device"
    device.mkdir(parents=True)
    for name, value in {"vendor": "0x1002", "device": "0x1586", "gpu_busy_percent": "97"}.items():
        (device / name).write_text(value)
    with faulty.running() as toy:
        report = bench("--url", toy.url, *QUICK, "--concurrency", 1, "--lanes", "greedy", "--prompts", "cold")
    assert report["contaminated"]
    assert "97% busy" in Path(report["files"]["html"]).read_text()


def test_a_lane_that_is_silently_not_drafted_shows_though_streams_do_not_say():
    options = LaneOptions((3,), (64,), 8, 1, ("greedy", "sampled", "mixed"), ("cold",))
    with faulty.running("draft-only-greedy", chat_only=True) as toy, connect(toy.url) as http:
        report = bench_running(replace(discover(http), speculation="draft"), options, print)
    assert [lane["acceptance"] for lane in report["lanes"]] == [0.75, 0, 0.5]
    assert "Nothing was drafted in 3 x 64, sampled, cold." in report["notes"]


def test_each_measurement_of_code_edits_has_every_kind_of_edit():
    with faulty.running() as toy:
        bench(
            "--url",
            toy.url,
            *QUICK,
            "--workload",
            "code-edit",
            "--lanes",
            "greedy",
            "--prompts",
            "cold",
            "--concurrency",
            1,
        )
    timed = [body["prompt"] for body in toy.requests[1:]]
    changes = ("LIMIT changed", "renamed", "docstring", "a new first function")
    assert all(change in prompt for change, prompt in zip(changes * 2, timed, strict=True))


def test_agents_on_a_server_that_tells_nothing_of_its_cache_get_times_alone():
    with faulty.running(chat_only=True) as toy:
        report = bench("--url", toy.url, "--workload", "agents", "--unit", 16, "--agents", 2, "--turns", 2)
    assert [len(shape["samples"][0]["requests"]) for shape in report["shapes"]] == [4, 4, 11]
    assert all(shape["ratio"] is None and shape["seconds"] for shape in report["shapes"])
    assert "only times are given" in Path(report["files"]["markdown"]).read_text()


def test_a_childs_cpu_time_is_our_own():
    spin = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True)\ninput()"
    before = contention._own_seconds(contention.LoadWatch()._pids)
    with subprocess.Popen(
        [sys.executable, "-c", spin], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        assert contention._own_seconds(contention.LoadWatch()._pids) - before > 0.25
        child.communicate(b"\n")


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--concurrency", "1,0"], "--concurrency cannot be"),
        (["--depth", ","], "--depth is empty"),
        (["--depth", "8k"], "do not fit a slot of 8192"),
        (["--lanes", "mixed", "--concurrency", 1], "two streams"),
        (["--workload", "poems"], "prose, code-edit"),
        (["--agents", 8], "Add --workload agents"),
        (["--workload", "agents", "--depth", 64], "--depth does not apply"),
        (["--workload", "agents", "--unit", "1k"], "does not fit a slot of 8192"),
    ],
)
def test_bad_usage(args, said):
    with faulty.running() as toy:
        assert said in refusal(2, "--url", toy.url, *args, command="bench")
    assert not toy.requests
