"""`onebit verify` as a command, on a stand-in."""

import socket

import pytest

from tests.support import faulty, machines
from tests.support.cli import onebit, onebit_json
from tests.support.planning import refusal
from tests.support.standin import HRX


def test_a_leak_is_a_failed_check_and_not_a_refusal_to_start(tiny, tmp_path):
    done = onebit(
        "verify",
        tiny,
        "--llama-server",
        faulty.program(tmp_path, faults=["leak"]),
        "--device",
        "cpu",
        "-np",
        2,
        "-c",
        256,
        code=1,
    )
    assert "another prompt's" in " ".join(done.stdout.split())
    assert "--parallel 1" in done.stdout


def test_a_url_with_a_key_behind_a_proxy_setting(tmp_path):
    (tmp_path / "key").write_text("s3cret\n")
    with faulty.running(key="s3cret", context=1024) as toy, faulty.running("error") as proxy:
        assert "--api-key-file" in onebit("verify", "--url", toy.url, code=2).stderr
        env = dict.fromkeys(("HTTP_PROXY", "ALL_PROXY", "http_proxy"), proxy.url) | {
            "NO_PROXY": "",
            "no_proxy": "",
        }
        done = onebit("verify", "--url", f"{toy.url}/v1/", "--api-key-file", tmp_path / "key", env=env)
    assert "9 passed" in done.stdout
    assert "s3cret" not in done.stdout + done.stderr


def test_a_server_that_is_not_there():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        report = onebit_json("verify", "--url", f"127.0.0.1:{closed.getsockname()[1]}", code=5)
    assert "is not serving" in report["error"]["message"]


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--url", "ftp://localhost"], "not an HTTP address"),
        (["--url", ""], "not an HTTP address"),
        (["--url", "http://localhost:port"], "not a URL"),
        (["--url", "http://me:pw@localhost:0x"], "not a URL"),
        (["--url", "ftp://localhost", "--threads", 2], "--threads cannot change"),
        (["--api-key-file", "key"], "is for --url"),
    ],
)
def test_bad_usage(args, said):
    assert said in refusal(2, *args, command="verify")


@pytest.mark.parametrize("fault", ["weak", "random-weights"])
def test_a_setup_of_which_no_answer_could_be_judged_does_not_pass(fault):
    with faulty.running(fault, context=1024) as toy:
        report = onebit_json("verify", "--url", toy.url, code=1)
    assert not report["passed"] and "fail" not in [each["result"] for each in report["checks"]]


@pytest.mark.parametrize(("off", "result"), [(1, "pass"), (72, "warn")])
def test_on_hrx_the_graph_with_most_nodes_on_the_cpu_is_reported(tiny, tmp_path, sysroot, off, result):
    machines.strix_halo(sysroot)
    engine = faulty.program(tmp_path, devices=[HRX], off_hrx_when_batched=off)
    report = onebit_json(
        "verify", tiny, "--llama-server", engine, "--device", "hrx", "-np", 2, "-c", 512, code=None
    )
    (check,) = [each for each in report["checks"] if each["name"] == "gpu-offload"]
    assert (
        check["result"] == result and f"{off} of a graph's 512 nodes are off HRX (MUL_MAT" in check["detail"]
    )
