"""An engine's faults, signals, and the commands for a running instance, on the stand-in engine."""

import os
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from onebit.builds import store
from onebit.engines.llama import failures
from onebit.engines.llama.errors import QuoteFilter
from tests.support import machines
from tests.support.cli import ONEBIT, onebit, onebit_json
from tests.support.planning import plan, value, write_profile
from tests.support.serving import alive, chat_body, events, free_port, serving, until
from tests.support.standin import HALO, HRX, behave, journal, standin


@pytest.fixture
def fake(tmp_path):
    return standin(tmp_path / "engine")


@pytest.fixture
def options(tiny, fake):
    return (tiny, "--llama-server", fake, "--device", "cpu", "-np", "1")


@pytest.mark.parametrize("pin", ["hrx", "hrx-next", None])
def test_the_hrx_plan_reaches_the_childs_argv_and_environment(tiny, fake, sysroot, monkeypatch, pin):
    libhsa = machines.therock(machines.strix_halo(sysroot))
    behave(fake, devices=[HRX])
    onebit("config", "set", "default_model", tiny)
    store.save_engine(store.EngineRecord("fork", fake, family="hrx", pin=pin, devices=("hrx", "cpu")))
    onebit("engine", "use", "fork")
    for name, text in {
        "GGML_HRX_DISABLE_DISPATCH": "a, b,",
        "LLAMA_ARG_KV_UNIFIED": "0",
        "ONEBIT_API_KEY": "k",
    }.items():
        monkeypatch.setenv(name, text)
    with serving("--device", "hrx", "--parallel", "4") as server, ThreadPoolExecutor() as pool:
        server.http.headers["x-api-key"] = "k"
        assert [each.status_code for each in pool.map(server.chat, "abcd")] == [200] * 4
        (start,) = journal(fake, "start")
    planned = plan("--device", "hrx", "--parallel", "4")["argv"][1:]
    assert start["argv"][: len(planned)] == planned
    assert (value(start, "-np"), "-kvu" in start["argv"]) == ("4", True)
    assert start["env"]["GGML_HRX_DISABLE_DISPATCH"] == "a,b,qwen.attention"
    assert start["env"]["IREE_HAL_AMDGPU_LIBHSA_PATH"] == str(libhsa)
    assert not {"LLAMA_ARG_KV_UNIFIED", "ONEBIT_API_KEY"} & start["env"].keys()


def test_without_a_terminal_what_is_missing_is_named(tiny):
    assert "onebit build --device cpu" in onebit("serve", tiny, "--device", "cpu", code=4).stderr
    assert "onebit pull org/repo:Q8_0" in onebit("serve", "org/repo:Q8_0", code=2).stderr


@pytest.mark.parametrize("prompt", ["do:hang", "do:stall"])
def test_an_engine_that_is_healthy_but_stuck_is_replaced(options, fake, prompt):
    behave(fake, ignore_term=True, gap=0.3)
    with serving(*options, "--stall-timeout", "2") as server, ThreadPoolExecutor() as pool:
        pid = server.model()["engine_pid"]
        stuck = pool.submit(server.chat, prompt)
        until(lambda: journal(fake, "request"))
        queued = pool.submit(server.chat)
        assert (stuck.result().status_code, stuck.result().json()["error"]["cause"]) == (502, "stalled")
        assert queued.result().status_code == 200
        assert not alive(pid)
        assert server.model()["restarts"] == {"stalled": 1}


def test_a_long_silent_load_and_prefill_are_left_alone(options, fake):
    behave(fake, load=4.5, prefill=4.5)
    with serving(*options, "--stall-timeout", "1.5") as server:
        assert server.chat("word " * 2000).status_code == 200
        (start,), (request,) = journal(fake, "start"), journal(fake, "request")
        assert request["time"] - start["time"] > 4
        assert time.monotonic() - request["time"] > 4


def test_after_a_device_loss_the_restart_waits_for_memory_to_drain(tiny, fake, sysroot):
    machines.strix_halo(sysroot)
    behave(fake, devices=[HALO])
    with serving(tiny, "--llama-server", fake, "-np", "1", ticks=True) as server:
        assert server.chat("do:echo-error ErrorDeviceLost").status_code == 500
        until(lambda: len(journal(fake, "probe")) == 2)
        assert server.chat("ErrorDeviceLost").status_code == 200
        assert server.model()["restarts"] == {}

        machines.set_gtt_used(sysroot, 70)
        assert server.chat("do:lose").status_code == 500
        until(lambda: "drain" in server.model()["detail"])
        assert "drain" in server.http.get("/health").json()["error"]["message"]
        server.wait_ticks(4)
        assert len(journal(fake, "start")) == 1
        machines.set_gtt_used(sysroot, 0.01)
        assert server.chat().status_code == 200
        assert server.model()["restarts"] == {"device-lost": 1}


def test_restarts_back_off_and_have_a_cap(options, fake):
    with serving(*options, "--max-restarts", "3") as server:
        behave(fake, warm_up_fails=True)
        server.chat("do:lose")
        assert server.process.wait(60) == 5
        assert "ErrorDeviceLost" in server.output().rpartition("error: ")[2]
    starts = [each["time"] for each in journal(fake, "start")]
    assert len(starts) == 4
    assert starts[3] - starts[2] >= 2


def test_an_abort_reaches_the_client_and_the_status(options):
    with serving(*options) as server:
        with server.stream("do:assert") as response:
            text = response.read().decode()
        message = events(text)[-1]["error"]["message"]
        assert "GGML_ASSERT(ne00 == ne10) failed" in message
        assert server.status()["log"] in message
        assert "[DONE]" not in text
        assert "half" not in text
        server.wait_ready()
        assert "GGML_ASSERT" in onebit("status").stdout
        assert "GGML_ASSERT" in onebit("logs").stdout


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        (
            "0.00.1 E llama_model_load: error loading model: unknown model architecture: 'x'",
            4,
            "engine-too-old",
        ),
        ("alloc_tensor_range: failed to allocate ROCm0 buffer of size 9", 5, "out-of-memory"),
        ("something nobody has seen", 4, "load-failed"),
    ],
)
def test_a_load_that_exits_is_reported_with_its_cause(options, fake, line, code, cause):
    behave(fake, load=0.2, dies_with=line)
    failed = onebit("serve", *options, "--port", "0", "--stall-timeout", "1h", code=code, timeout=60).stderr
    assert f"({cause}): {line}" in failed
    assert line in onebit("logs").stdout


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ggml_vulkan: device lost on Vulkan0", "device-lost"),
        ("radv/amdgpu: Not enough memory for command submission.", "device-lost"),
        ("Memory access fault by GPU node-1", "gpu-fault"),
        ("vk::Device::allocateMemory: ErrorOutOfDeviceMemory", "out-of-memory"),
        ("wrong number of tensors; expected 81, got 58", "engine-too-old"),
        ("ROCm error: no kernel image is available for execution on the device", "wrong-gfx"),
        ("ggml_vulkan: No devices found.", "no-gpu"),
    ],
)
def test_failure_lines(line, cause):
    assert failures.from_exit(1, [f"0.01.2 E {line}", "exiting"], served=False, on_gpu=True).cause == cause


@pytest.mark.parametrize("loading", [True, False])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_engine_outlives_onebit(options, fake, number, loading):
    behave(fake, load=600 if loading else 0, gap=0.1)
    with serving(*options, "--drain-timeout", "0.5", wait=not loading) as server:
        pid = until(lambda: journal(fake, "start"))[0]["pid"]
        with server.send_raw(chat_body(stream=True, max_tokens=9999)) as link:
            until(lambda: server.model()["queued"] if loading else journal(fake, "request"))
            server.process.send_signal(number)
            assert server.process.wait(60) == (-9 if number == signal.SIGKILL else 0)
            until(lambda: not alive(pid))
            assert (b'"error"' in link.makefile("rb").read()) == (number != signal.SIGKILL)
    behave(fake)
    with serving(*options, port=server.port):
        pass
    assert not list(Path(os.environ["XDG_RUNTIME_DIR"]).rglob("*.sock"))


def test_a_closed_terminal_stops_onebit(options, fake):
    master, terminal = os.openpty()
    with serving(*options, stderr=terminal) as server:
        os.close(master)
        server.process.send_signal(signal.SIGHUP)
        assert server.process.wait(60) == 0
    os.close(terminal)
    assert not alive(journal(fake, "start")[0]["pid"])


def test_a_stale_record_gets_no_bystander_killed(options, home):
    with serving(*options) as server, subprocess.Popen(["sleep", "60"]) as bystander:
        server.process.kill()
        record = home / "state/instances" / f"{server.port}.json"
        until(lambda: not alive(server.process.pid))
        assert "not running" in onebit("status", code=1).stderr
        record.write_text(
            record.read_text().replace(f'"pid": {server.process.pid}', f'"pid": {bystander.pid}')
        )
        onebit("stop", code=1)
        assert bystander.poll() is None
        bystander.kill()


def test_sigterm_drains_and_a_second_signal_forces(options, fake):
    for forced in (False, True):
        behave(fake)
        with serving(*options, "--drain-timeout", "1h") as server, server.stream("do:wait") as response:
            server.process.terminate()
            until(lambda: server.http.get("/health").status_code == 503)
            assert server.chat().status_code == 503
            if forced:
                server.process.terminate()
            else:
                behave(fake, go_on=True)
            assert (b"[DONE]" in response.read()) != forced
            assert server.process.wait(60) == 0


def test_a_taken_port_shows_before_any_load(options, fake):
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        assert "is taken" in onebit("serve", *options, "--port", stranger.getsockname()[1], code=5).stderr
    assert not journal(fake, "start")
    command = [ONEBIT, "serve", *map(str, options), "--port", str(free_port())]
    both = [subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) for _ in range(2)]
    until(lambda: any(each.poll() for each in both) and journal(fake, "start"))
    onebit("stop")
    assert sorted(each.wait(60) for each in both) == [0, 5]
    assert len(journal(fake, "start")) == 1


def test_the_memory_floor_stops_cleanly_with_the_figures(options, fake, sysroot):
    machines.strix_halo(sysroot)
    with serving(*options, "--memory-floor", "18G") as server:
        machines.set_memory(sysroot, 125, available=17)
        assert server.process.wait(60) == 5
        assert "17.0 GiB, below the floor of 18.0 GiB" in server.output()
    assert not alive(journal(fake, "start")[0]["pid"])


def test_the_start_gate_waits_for_clean_gpu_memory(tiny, fake, sysroot):
    machines.set_gtt_used(machines.strix_halo(sysroot), 5)
    behave(fake, devices=[HALO])
    given = (tiny, "--llama-server", fake, "-np", "1", "--start-gate", "1G")
    assert "5.0 GiB of GPU memory is in use" in onebit("serve", *given, "--port", "0", code=5).stderr
    with serving(*given, wait=False) as server:
        until(lambda: server.model()["state"] == "waiting")
        machines.set_gtt_used(sysroot, 0.5)
        assert server.chat().status_code == 200


def test_a_log_reader_that_never_reads_does_not_block_serving(options, fake, home):
    behave(fake, chatter=0.0002)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with pytest.raises(BlockingIOError):
        while True:
            os.write(writer, bytes(4096))
    os.set_blocking(writer, True)
    with serving(*options, stdout=writer, stderr=writer) as server:
        until(lambda: (home / "state/logs" / f"{server.port}.log.1").exists())
        assert server.chat().status_code == 200
        server.process.terminate()
        assert server.process.wait(60) == 0
    os.close(reader)
    os.close(writer)


def test_reload_plans_first_holds_requests_and_goes_back(home, tiny, fake):
    def set_profile(more):
        write_profile(home, "p", f"model: {tiny}\nllama_server: {fake}\ndevice: cpu\nparallel: 1\n{more}")

    set_profile("")
    with serving("--profile", "p") as server, ThreadPoolExecutor() as pool:
        set_profile("stall_timeout: 99")
        assert onebit_json("reload", "--profile", "p")["restarted"] == []
        set_profile("args: --port 1")
        assert "onebit owns it" in onebit("reload", code=2).stderr
        assert len(journal(fake, "start")) == 1

        set_profile("threads: 3")
        with server.stream("do:wait") as running:
            server.process.send_signal(signal.SIGHUP)
            until(lambda: server.model()["state"] == "draining")
            held = pool.submit(server.chat, "held")
            until(lambda: server.model()["queued"])
            behave(fake, go_on=True)
            assert b"[DONE]" in running.read()
        assert held.result().status_code == 200
        second = journal(fake, "start")[1]
        assert (value(second, "-t"), journal(fake, "request")[-1]["pid"]) == ("3", second["pid"])

        set_profile("args: --bad")
        dies = {"dies_with": "error: invalid argument: --bad", "dies_if": "--bad"}
        behave(fake, **dies, never_loads_with="--bad")
        reload = pool.submit(onebit, "reload", code=4)
        until(lambda: len(journal(fake, "start")) == 3)
        held = pool.submit(server.chat, "held")
        until(lambda: server.model()["queued"])
        behave(fake, **dies)
        assert held.result().status_code == 200
        assert "went back to the previous plan" in reload.result().stderr
        assert journal(fake, "start")[-1]["argv"] == second["argv"]


def test_with_several_instances_commands_ask_for_one(options):
    with serving(*options) as first, serving(*options) as second:
        assert str(second.port) in onebit("status", code=2).stderr
        assert onebit_json("status", "--port", first.port)["pid"] == first.process.pid
        with subprocess.Popen(
            [ONEBIT, "logs", "-f", "-p", str(first.port)], stdout=subprocess.PIPE, text=True
        ) as follower:
            assert "Listening" in follower.stdout.readline()
            onebit("stop", "--port", first.port)
            assert any("Stopping" in line for line in follower.stdout)
            follower.kill()
        with pytest.raises(httpx.ConnectError):
            first.chat()
        with subprocess.Popen([ONEBIT, "status", "--watch"], stdout=subprocess.PIPE, text=True) as watcher:
            headings = (line for line in watcher.stdout if line.startswith("onebit at"))
            assert next(headings) != next(headings)
            watcher.kill()


@pytest.mark.parametrize(("number", "cause"), [("SIGSTOP", "frozen"), ("SIGKILL", "killed")])
def test_a_fault_during_the_self_check_is_named_as_at_any_other_time(options, fake, number, cause):
    behave(fake, signal_in_self_check=number)
    failed = onebit("serve", *options, "-np", "2", "--stall-timeout", "1", "--port", "0", code=5, timeout=100)
    assert f"({cause})" in failed.stderr
    assert "id_slot" in journal(fake, "probe")[-1]["keys"]


def test_an_engine_that_leaks_is_replaced_once_and_not_in_a_loop(options, fake):
    with serving(*options, "--leak-margin", "16M", "--cache-ram", "0", "-c", "256", ticks=True) as server:
        first = until(lambda: (found := server.model())["held"]["resident_bytes"] and found)
        leak = f"do:leak {(first['held']['planned_host_bytes'] >> 20) + 32}"
        assert server.chat(leak).status_code == 200
        until(lambda: (held := server.model()["held"])["replacements"] and held["resident_bytes"])
        assert not alive(first["engine_pid"]) and "RAM has grown" in server.output()
        assert server.chat(leak).status_code == 200
        until(lambda: server.model()["held"]["leaking"])
        server.wait_ticks(14)
        shown = onebit("status").stdout
        assert "Replaced for a leak: 1" in shown and "RAM has grown" in shown
        assert (len(journal(fake, "start")), server.model()["restarts"]) == (2, {})


def test_a_restart_that_fails_for_no_known_cause_is_tried_again(options, fake):
    with serving(*options) as server:
        behave(fake, dies_with="createBuffer: ErrorUnknown")
        server.chat("do:lose")
        until(lambda: "load-failed" in server.model()["restarts"])
        behave(fake)
        assert server.chat().status_code == 200


def test_what_the_engine_quotes_is_neither_logged_nor_taken_for_a_cause():
    lines = [
        "0.1.2 W srv x: got exception: error: invalid argument",
        "private",
        "a.c:1: GGML_ASSERT(x) failed",
    ]
    kept = list(filter(None, map(QuoteFilter(), lines)))
    assert kept == ["0.1.2 W srv x: got exception: [left out]", lines[2]]
    assert failures.from_exit(-6, kept, served=True, on_gpu=False).cause == "crash"


def test_a_stop_during_a_reload_answers_the_held_requests(options, fake, home):
    with serving(*options) as server, ThreadPoolExecutor() as pool:
        behave(fake, load=600)
        (home / "config.yaml").write_text("threads: 3")
        reload = pool.submit(onebit, "reload", code=5)
        until(lambda: len(journal(fake, "start")) == 2)
        held = pool.submit(server.chat)
        until(lambda: server.model()["queued"])
        server.process.terminate()
        assert held.result().status_code == 503
        assert "stopping" in reload.result().stderr


def test_a_model_that_cannot_wake_now_wakes_later(options, sysroot):
    machines.no_gpu(sysroot)
    with serving(*options, "--idle-unload", "0.5") as server:
        until(lambda: server.model()["state"] == "unloaded")
        machines.set_memory(sysroot, 32, available=0.1)
        assert server.chat().status_code == 503
        machines.set_memory(sysroot, 32)
        assert server.chat().status_code == 200
