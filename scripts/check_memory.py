"""Compare plans with the peak memory of the running server, after a long chat with several conversations.

    python -m scripts.check_memory [--device vulkan] [CASE ...]

The models have real shapes and zero weights. It fails if a plan is under the peak, or more than 10% over it.
ONEBIT_TEST_ENGINE names the llama-server. On a GPU, nothing else may start or stop meanwhile.
"""

import argparse
import base64
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import psutil

from onebit.config.layers import Layer, Stack, derived
from onebit.config.values import MIB
from onebit.engines.registry import make_plan
from onebit.host.machine import read_machine
from onebit.plan.environment import applied
from onebit.plan.values import Plan
from scripts import hollow_model, shapes, testbed
from scripts.hollow_model import Type
from scripts.shapes import Shape

_BUFFER = re.compile(r"(\S+) +(model|KV|RS|compute|output) buffer size = +([\d.]+) MiB")
_DEADLINE = 1800


@dataclass(frozen=True)
class Case:
    shape: Shape
    kind: Type = Type.Q8_0
    draft: Shape | None = None
    projector: Shape | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    first_message: int = 1200
    """In tokens. It must be longer than the model's window."""
    turn: int = 100
    turns: int = 22
    fills_context: bool = True
    """Whether one last prompt is as long as a slot, which is slow on a CPU."""
    image_side: int = 2048


@dataclass(frozen=True)
class Measured:
    plan: Plan
    host: int
    gpu: int
    buffers: Counter[str]
    """What the server's log says that it allocated, in bytes: model, KV, RS, compute and output."""
    log: str

    @property
    def planned_host(self) -> int:
        """Parked conversations are in onebit's process, not in the engine's."""
        return self.plan.memory.demand.host - self.plan.parking.memory_bytes

    @property
    def planned_gpu(self) -> int:
        return sum(size for _, size in self.plan.memory.demand.devices)

    @property
    def ratio(self) -> float:
        return (self.planned_host + self.planned_gpu) / (self.host + self.gpu)


def cases() -> dict[str, Case]:
    moe = shapes.mixture_of_experts()
    return {
        "plain": Case(shapes.qwen3()),
        "sliding-window": Case(shapes.sliding_window()),
        "moe": Case(moe, Type.Q4_K),
        "moe-experts-in-ram": Case(moe, Type.Q4_K, settings={"args": ("-ncmoe", "16")}, turns=4),
        "mla": Case(shapes.latent_attention(), Type.Q4_K),
        "hybrid": Case(shapes.delta_net()),
        "hybrid-mtp": Case(shapes.delta_net(mtp=True), settings={"spec": "mtp"}),
        "qwen4exp": Case(shapes.flash_next(12, experts=128, table_rows=1_600_000)),
        "draft": Case(shapes.qwen3(), draft=shapes.qwen3(28, 1024, 3072, 16)),
        "gemma3-projector": Case(shapes.sliding_window(), projector=shapes.projector("gemma3")),
        "qwen-projector": Case(shapes.delta_net(), projector=shapes.projector("qwen3vl_merger")),
    }


def plan_for(case: Case, folder: Path, engine: Path, device: str) -> Plan:
    model = hollow_model.write(folder / "model.gguf", case.shape, case.kind, chats=True)
    given = {"model": str(model), "llama_server": str(engine), "device": device, "mmproj": "none"}
    if case.draft:
        given["draft"] = str(hollow_model.write(folder / "draft.gguf", case.draft, chats=True))
    if case.projector:
        given["mmproj"] = str(hollow_model.write(folder / "mmproj.gguf", case.projector, Type.F16))
    # Pages of a mapped file that the engine has copied elsewhere would count as its own, though they are free to go.
    unmapped = () if device == "cpu" and case.kind != Type.Q4_K else ("--load-mode", "none")
    usual = {"parallel": 2, "ctx_per_slot": 16384, "args": ("-lv", "4", *unmapped)}
    return make_plan(Stack((Layer(derived("usual"), given | usual), Layer(derived("case"), case.settings))))


def _grey_png(side: int) -> str:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress((b"\0" + b"\x80" * side) * side))
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")).decode()


def _chat(client: httpx.Client, case: Case, plan: Plan) -> None:
    def answer(messages: list[dict[str, Any]], slot: int) -> str:
        body = {"messages": messages, "max_tokens": 4, "temperature": 0, "id_slot": slot}
        reply = client.post("/v1/chat/completions", json=body).raise_for_status()
        return reply.json()["choices"][0]["message"]["content"]

    def converse(slot: int) -> None:
        messages = [{"role": "system", "content": str(slot) * case.first_message}]
        for _ in range(case.turns):
            messages.append({"role": "user", "content": "u" * case.turn})
            messages.append({"role": "assistant", "content": answer(messages, slot)})

    if case.fills_context:
        answer([{"role": "user", "content": "f" * (plan.limits.ctx_per_slot - 256)}], 0)
    with ThreadPoolExecutor(plan.limits.slots) as pool:
        list(pool.map(converse, range(plan.limits.slots)))
    if case.projector and case.image_side:
        image = {"url": f"data:image/png;base64,{_grey_png(case.image_side)}"}
        answer([{"role": "user", "content": [{"type": "image_url", "image_url": image}]}], 0)


def _gpu_memory() -> int:
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return sum(map(int, subprocess.check_output(query, timeout=30).split())) * MIB
    return sum(gpu.memory_used for gpu in read_machine().gpus)


def _host_peak(pid: int) -> int:
    """The kernel's own high-water mark, where it keeps one."""
    marked = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(marked[1]) * 1024 if marked else psutil.Process(pid).memory_info().rss


def _wait_until_ready(client: httpx.Client, server: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + _DEADLINE
    while server.poll() is None and time.monotonic() < deadline:
        try:
            if client.get("/health").status_code == 200:
                return
        except httpx.TransportError:
            pass
        time.sleep(0.05)
    raise RuntimeError(f"The server did not start:\n{log.read_text()[-2000:]}")


def measure(case: Case, engine: Path, device: str = "cpu") -> Measured:
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder, peaks, done = Path(name), Counter[str](), threading.Event()
        plan, socket, log = plan_for(case, folder, engine, device), f"{name}/engine.sock", folder / "log"
        idle = 0 if device == "cpu" else _gpu_memory()

        def sample() -> None:
            peaks["host"] = max(peaks["host"], _host_peak(server.pid))
            peaks["gpu"] = 0 if device == "cpu" else max(peaks["gpu"], _gpu_memory() - idle)

        def watch() -> None:
            while not done.wait(0.1):
                sample()

        client = httpx.Client(
            transport=httpx.HTTPTransport(uds=socket), base_url="http://engine", timeout=_DEADLINE
        )
        command, env = [*plan.argv, "--host", socket], applied(plan.env, os.environ)
        with (
            client,
            log.open("wb") as output,
            subprocess.Popen(command, env=env, stdout=output, stderr=output) as server,
        ):
            watcher = threading.Thread(target=watch)
            try:
                _wait_until_ready(client, server, log)
                watcher.start()
                _chat(client, case, plan)
                sample()
            finally:
                done.set()
                if watcher.is_alive():
                    watcher.join()
                server.kill()
        text, buffers = log.read_text(errors="replace"), Counter[str]()
        for _, part, size in _BUFFER.findall(text):
            buffers[part] += int(float(size) * MIB)
        return Measured(plan, peaks["host"], peaks["gpu"], buffers, text)


def main() -> int:
    known = cases()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join(known))
    options = parser.parse_args()
    print(
        "| Case | GPU planned | GPU peak | Host planned | Host peak | Plan over peak |\n|---|---|---|---|---|---|"
    )
    wrong = False
    for name in options.names or known:
        found = measure(known[name], testbed.pinned_engine(), options.device)
        sizes = (found.planned_gpu, found.gpu, found.planned_host, found.host)
        print(
            f"| {name} | {' | '.join(str(each // MIB) for each in sizes)} | {found.ratio:.3f} |", flush=True
        )
        wrong |= found.planned_gpu < found.gpu or found.planned_host < found.host or found.ratio > 1.1
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
