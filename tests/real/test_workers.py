"""A model spread over two real workers on loopback."""

import os
import signal
import socket
import struct
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from onebit.builds import store
from onebit.builds.rpc import ask_worker
from onebit.config.layers import Layer, Stack, derived
from onebit.errors import EngineError, RefusedError
from onebit.server.worker import plan_worker
from tests.support.cli import ONEBIT, onebit, onebit_json
from tests.support.planning import value
from tests.support.serving import alive, events, free_port, serving, until
from tests.support.standin import HRX, standin


class Worker:
    def __init__(self, engine, *wrapper):
        self.port = free_port()
        self.endpoint = f"127.0.0.1:{self.port}"
        self._command = [
            *wrapper,
            ONEBIT,
            "worker",
            "--device",
            "cpu",
            "--threads",
            "1",
            "--llama-server",
            engine,
            "-p",
            str(self.port),
        ]
        self.start()

    def start(self):
        self.process = subprocess.Popen(
            self._command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        assert "Worker for cpu" in self.process.stderr.readline()

    @property
    def child(self):
        return psutil.Process(self.process.pid).children()[0]

    def stop(self, number=signal.SIGTERM):
        if self.process.returncode is None:
            self.process.send_signal(number)
            self.process.communicate(timeout=60)


@contextmanager
def workers(engine, count=2):
    started = [Worker(engine) for _ in range(count)]
    try:
        yield started
    finally:
        for worker in started:
            worker.stop()


def keepalive_timers(port):
    """Counts the ends of open connections to a port whose next probe is less than a minute away."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    timers = [row[5].split(":") for row in rows if f":{port:04X}" in row[1] + row[2] and row[3] == "01"]
    return sum(kind == "02" and int(hundredths, 16) < 6000 for kind, hundredths in timers)


def test_a_hang_up_ends_a_worker_unless_it_runs_under_nohup(engine):
    plain, kept = Worker(engine), Worker(engine, "nohup")
    try:
        kept.process.send_signal(signal.SIGHUP)
        plain.stop(signal.SIGHUP)
        assert plain.process.returncode == 0
        with pytest.raises(subprocess.TimeoutExpired):
            kept.process.wait(2)
        assert alive(kept.child.pid)
    finally:
        kept.stop()


def test_two_workers_hold_the_model_and_come_back_from_faults(model, engine):
    options = (model, "--llama-server", engine, "--device", "cpu", "--threads", "1", "-c", "2048")

    def answer(server):
        return server.chat("What is the capital of France?", max_tokens=16).json()["choices"][0]["message"][
            "content"
        ]

    with serving(*options) as server:
        local = answer(server)
    with workers(engine) as (first, second):
        empty = [each.child.memory_info().rss for each in (first, second)]
        options += ("--rpc", f"{first.endpoint},{second.endpoint}")
        with serving(*options, "--stall-timeout", "4") as server:
            assert answer(server) == local
            assert all(
                each.child.memory_info().rss - rss > 40 << 20
                for each, rss in zip((first, second), empty, strict=True)
            )
            planned = onebit_json("plan", *options)
            assert (value(planned, "--device"), planned["warnings"]) == ("RPC0,RPC1", [])
            assert planned["argv"].index("--rpc") < planned["argv"].index("--device")
            assert all(pool["needed_bytes"] > 40 << 20 for pool in planned["memory"]["pools"][:2])

            def named(worker):
                health = server.http.get("/health")
                return health.status_code == 503 and worker.endpoint in health.text

            for busy in (False, True):
                pid = second.child.pid
                if busy:
                    with server.stream(max_tokens=1500, ignore_eos=True) as response:
                        second.stop(signal.SIGKILL)
                        assert events(response.read().decode())[-1]["error"]["cause"] == "worker-lost"
                else:
                    second.stop(signal.SIGKILL)
                until(lambda pid=pid: named(second) and not alive(pid))
                assert second.endpoint in onebit("status").stdout
                second.start()
                server.wait_ready()
                assert answer(server) == local

            with server.stream(max_tokens=1500, ignore_eos=True) as response:
                os.kill(first.child.pid, signal.SIGSTOP)
                assert "error" in events(response.read().decode())[-1]
            until(lambda: named(first))
            os.kill(first.child.pid, signal.SIGCONT)
            server.wait_ready()
            assert answer(server) == local


def test_a_worker_that_is_lost_as_soon_as_the_model_is_ready_is_noticed_without_a_request(model, engine):
    with (
        workers(engine, 1) as (worker,),
        serving(
            model, "--llama-server", engine, "--device", "cpu", "-np", 1, "--rpc", worker.endpoint
        ) as server,
    ):
        worker.stop(signal.SIGKILL)
        failure = until(lambda: server.model()["last_failure"], what=server.output)
        assert (failure["cause"], worker.endpoint in failure["message"]) == ("worker-lost", True)


def test_both_ends_probe_an_idle_link_so_that_a_silent_loss_frees_them(model, engine):
    with (
        workers(engine, 1) as (worker,),
        serving(model, "--llama-server", engine, "--device", "cpu", "-np", 1, "--rpc", worker.endpoint),
    ):
        until(lambda: keepalive_timers(worker.port) == 2)


def test_a_worker_replaces_its_dead_server(engine):
    with workers(engine, 1) as (worker,):
        assert "--cache" in worker.child.cmdline()
        worker.child.kill()
        assert any("Worker for cpu" in line for line in worker.process.stderr)
        assert ask_worker(worker.endpoint, None).memory[0] > 0


def test_a_worker_beyond_loopback_needs_consent_that_config_yaml_cannot_give(home):
    (home / "config.yaml").write_text("allow_unauthenticated: true")
    assert "no authentication" in onebit("worker", "--host", "0.0.0.0", code=2).stderr


def test_a_worker_of_another_protocol_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def hello():
            with listener.accept()[0] as link:
                link.recv(64)
                link.sendall(struct.pack("<Q4B24x", 28, 9, 1, 0, 0))

        threading.Thread(target=hello).start()
        with pytest.raises(EngineError, match=r"speaks RPC 9\.1\.0, and this engine 10\.0\.2"):
            ask_worker(f"127.0.0.1:{listener.getsockname()[1]}", (10, 0, 2))


def test_an_engine_without_rpc_is_refused(model, old_engine):
    failed = onebit("serve", model, "--llama-server", old_engine, "--rpc", f"127.0.0.1:{free_port()}", code=2)
    assert "without RPC" in failed.stderr


def test_an_hrx_worker_always_gets_the_dispatch_fix_and_must_be_sound_with_any_model(tmp_path):
    binary = standin(tmp_path, devices=[HRX])
    binary.with_name("ggml-rpc-server").touch()
    stack = Stack((Layer(derived("test"), {"device": "hrx", "llama_server": str(binary)}),))
    with pytest.raises(RefusedError, match="sees no model"):
        plan_worker(stack)
    store.save_engine(store.EngineRecord("next", binary, pin="hrx-next", devices=("hrx",)))
    found = plan_worker(stack)
    assert found.launch.env["GGML_HRX_DISABLE_DISPATCH"] == "qwen.attention"
    assert any("-kvu" in each.hint for each in found.warnings)
