"""A seeded soak on loopback: three tiny models on the real engine and one of another kind, three keys, and faults.

`python -m tests.support.soak [REQUESTS [SEED]]` runs it and prints its figures. The disk that fills is a small
tmpfs in a mount namespace of its own. Where the machine allows none, that one fault is left out.
"""

import json
import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from scripts import testbed
from tests.support import tiny_models
from tests.support.chat_server import chat_server
from tests.support.cli import onebit
from tests.support.planning import write_profile
from tests.support.serving import alive, serving, until
from tests.support.soak_clients import ECHO, EXTRA, Clients
from tests.support.soak_faults import DESCRIPTOR_LIMIT, Faults

FAULTS = ("kill", "freeze", "reload", "failed_reload", "silent_clients", "full_disk")
_CLIENTS = 8
_ROUND = 400
"""Requests between two readings of memory, descriptors and disk. Each round has every fault once."""
_ROUNDS_TO_FILL = 3
_CACHE_MIB = 8
_LOG_BYTES_A_REQUEST = 4096
_UNSHARE = ("unshare", "--map-root-user", "--mount")


class Setup:
    """The profiles. F32 throughout keeps a greedy answer the same however requests are batched."""

    def __init__(self, home, has_own_disk):
        self.home, self.disk = home, home / "disk"
        self.disk.mkdir()
        if has_own_disk:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48m", "soak", self.disk], check=True)
        for name in ("state", "cache"):
            (self.disk / name).mkdir()
            (home / name).symlink_to(self.disk / name)
        (home / "config.yaml").write_text("device: cpu\nstall_timeout: 5\nmax_restarts: 20\n")
        self._llama = (
            f"llama_server: {testbed.pinned_engine()}\nthreads: 1\nctx_per_slot: 2k\ncache_type: f32\n"
            f"flash_attn: off\nkeep_cache_limit: {_CACHE_MIB}\npark_ram: {_CACHE_MIB}\n"
        )
        self.write_plain("args: -kvu")
        self.write_extra(True)
        write_profile(
            home, "hybrid", f"{self._llama}model: {tiny_models.model('hybrid')}\nparallel: 2\nkeep_cache: on"
        )
        line = f"{chat_server(home / 'other')} --host {{host}} --port {{port}} --model {{model}}"
        onebit("engine", "add", "other", "--kind", "openai", "--command", line)
        write_profile(
            home, ECHO, f"engine: other\nmodel: {tiny_models.model()}\nparallel: 2\nctx_per_slot: 2k"
        )

    def write_plain(self, more):
        text = f"{self._llama}model: {tiny_models.model()}\nparallel: 3\nkeep_loaded: on\n{more}"
        write_profile(self.home, "plain", text)

    def write_extra(self, present):
        path = write_profile(
            self.home, EXTRA, f"{self._llama}model: {tiny_models.model(seed=1)}\nparallel: 1"
        )
        if not present:
            path.unlink()


def _bytes_under(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _reading(server, setup):
    """Takes the figures at rest, with every model unloaded, so that they can be compared."""
    until(lambda: not any(each["busy"] or each["queued"] for each in server.status()["models"]))
    for each in server.status()["models"]:
        server.instance.post("/onebit/unload", {"model": each["name"]})
    time.sleep(2)
    process = psutil.Process(server.process.pid)
    assert not process.children()
    return {
        "resident_mib": round(process.memory_info().rss / (1 << 20), 1),
        "descriptors": process.num_fds(),
        "cache_bytes": _bytes_under(setup.disk / "cache"),
        "log_bytes": _bytes_under(setup.disk / "state"),
    }


def _round(numbers, clients, faults, kinds, chance):
    schedule, lock = (
        dict(zip(chance.sample(numbers[: -2 * _CLIENTS], len(kinds)), kinds, strict=True)),
        threading.Lock(),
    )

    def step(number):
        if fault := schedule.get(number):
            with lock:
                getattr(faults, fault)()
        return clients.ask(number)

    with ThreadPoolExecutor(_CLIENTS) as pool:
        return Counter(pool.map(step, numbers)) + Counter(f"fault: {kind}" for kind in kinds)


def _check_flat(readings, requests):
    first, last = readings[0], readings[-1]
    assert last["descriptors"] <= first["descriptors"] + 2, readings
    assert last["resident_mib"] <= first["resident_mib"] + 16, readings
    # Until then, memory grows with the lists of recent requests, log lines and evicted conversations.
    for filled in readings[_ROUNDS_TO_FILL:]:
        assert last["resident_mib"] <= filled["resident_mib"] + 2, readings
    assert last["cache_bytes"] <= (_CACHE_MIB + 1) << 20, readings
    assert last["log_bytes"] <= min(requests * _LOG_BYTES_A_REQUEST + (1 << 20), 33 << 20), readings


def _limit_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTOR_LIMIT, DESCRIPTOR_LIMIT))


def soak(home, requests, seed, has_own_disk):
    setup, chance, outcomes, readings = Setup(home, has_own_disk), random.Random(seed), Counter(), []
    kinds = [kind for kind in FAULTS if has_own_disk or kind != "full_disk"]
    rounds = max(requests // _ROUND, 1)
    with serving("--all", preexec_fn=_limit_descriptors) as server:
        clients, faults = Clients(server, seed), Faults(server, setup, chance)
        outcomes.update(map(clients.ask, range(requests, requests + _CLIENTS)))
        readings.append(_reading(server, setup))
        for at in range(rounds):
            numbers = range(requests * at // rounds, requests * (at + 1) // rounds)
            outcomes += _round(numbers, clients, faults, kinds, chance)
            readings.append(_reading(server, setup))
            clients.check_what_each_key_sees()
        setup.write_extra(True)
        setup.write_plain("args: -kvu")
        server.instance.post("/onebit/reload")
        replayed = min(len(clients.answers), requests // 8)
        assert not (differing := clients.replay(replayed)), f"{len(differing)} differ, such as {differing[0]}"
        restarts = sum((Counter(each["restarts"]) for each in server.status()["models"]), Counter())
        assert restarts.total() <= 2 * rounds, f"an engine was replaced without a fault: {restarts}"
        engines = [child.pid for child in psutil.Process(server.process.pid).children()]
        server.process.terminate()
        assert server.process.wait(60) == 0
    _check_flat(readings, requests)
    assert not [pid for pid in (*faults.engines, *engines) if alive(pid)]
    assert not list(Path(server.instance.socket).parent.glob(f"{server.process.pid}-*"))
    return {
        "outcomes": outcomes,
        "replayed": replayed,
        "copies": clients.copies,
        "restarts": restarts,
        "readings": readings,
    }


def _can_mount():
    trial = [*_UNSHARE, "mount", "-t", "tmpfs", "soak", tempfile.gettempdir()]
    return bool(shutil.which(_UNSHARE[0])) and subprocess.run(trial, capture_output=True).returncode == 0


def main():
    requests, seed = (int(word) for word in [*sys.argv[1:], *["2000", "1"][len(sys.argv) - 1 :]])
    if home := os.environ.get("SOAK_HOME"):
        figures = soak(Path(home), requests, seed, has_own_disk=os.environ["SOAK_DISK"] == "1")
        return print(json.dumps(figures, indent=2, sort_keys=True))
    with tempfile.TemporaryDirectory(prefix="soak") as folder:
        can_mount = _can_mount()
        own = dict.fromkeys(
            ("SOAK_HOME", "ONEBIT_HOME", "XDG_RUNTIME_DIR", "HF_HUB_CACHE", "OLLAMA_MODELS"), folder
        )
        command = [*(_UNSHARE if can_mount else ()), sys.executable, "-m", __spec__.name, *sys.argv[1:]]
        return subprocess.run(command, env=os.environ | own | {"SOAK_DISK": str(int(can_mount))}).returncode


if __name__ == "__main__":
    sys.exit(main())
