"""What the front itself costs: latency, CPU for each streamed event, and memory under load."""

import json
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from threading import Barrier

from scripts.bench.rig import Client, Front, Rig, nginx, onebit, planned_argv, report, running
from tests.support import tiny_models

_ONE_TOKEN = {"model": "small", "prompt": "Hi", "max_tokens": 1, "temperature": 0}
_ONE_MESSAGE = {"model": "small", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
_REQUESTS = {
    "/tokenize": {"model": "small", "content": "Hello there"},
    "/v1/completions": _ONE_TOKEN,
    "/v1/chat/completions": _ONE_MESSAGE,
    "/v1/messages": _ONE_MESSAGE,
}


def _options(rig: Rig) -> list[object]:
    engine = ("--llama-server", rig.engine, "--device", "cpu", "--threads", 1)
    return [rig.small_model, *engine, "-np", 4, "-c", 16384]


@contextmanager
def _fronts(rig: Rig) -> Iterator[dict[str, Front]]:
    argv = planned_argv(_options(rig))
    with ExitStack() as stack:
        bare = stack.enter_context(running(argv))
        router = [argv[0], "--models-dir", rig.small_model.parent, *argv[argv.index("--device") :]]
        yield {
            "bare": bare,
            "nginx": stack.enter_context(nginx(rig.folder, bare)),
            "router mode": stack.enter_context(running(router)),
            "onebit": stack.enter_context(running(onebit("serve", *_options(rig)))),
        }


def latency(rig: Rig) -> None:
    with _fronts(rig) as fronts:
        for path, body in _REQUESTS.items():
            samples: dict[str, list[float]] = {name: [] for name in fronts}
            for turn in range(41):
                for name, front in fronts.items():
                    client = Client(front.port)
                    for at in range(26):
                        began = time.perf_counter()
                        client.post(path, body)
                        if turn > 0 and at > 0:  # The first turn warms up, and the first request connects.
                            samples[name].append((time.perf_counter() - began) * 1000)
                        time.sleep(0.001)
            bare = median(samples.pop("bare"))
            added = {name: median(each) - bare for name, each in samples.items()}
            ratio = added["onebit"] / added["router mode"]
            text = ", ".join(f"{name} +{ms:.2f} ms" for name, ms in added.items())
            report(f"{path} (bare {bare:.2f} ms)", f"{text}; {ratio:.2f}x router mode", ratio < 1, "under 1x")


def _agent_request(turns: int) -> dict[str, object]:
    """Shaped like Claude Code's. Its text is rules of dashes, so that 500 KB are few tokens for the engine."""
    text = ("-" * 64 + " ") * 36
    tools = [
        {"name": f"tool{at}", "description": text, "input_schema": {"type": "object"}} for at in range(16)
    ]
    messages: list[object] = [{"role": "user", "content": [{"type": "text", "text": text}]}]
    for at in range(turns):
        call = {"type": "tool_use", "id": f"call{at}", "name": "tool0", "input": {"path": f"file{at}"}}
        result = {"type": "tool_result", "tool_use_id": f"call{at}", "content": text}
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cc_version=1"},
        {"type": "text", "text": text},
    ]
    return {"model": "small", "system": system, "tools": tools, "messages": messages, "max_tokens": 1}


def agent_request(rig: Rig) -> None:
    """The engine's own time to read such a request varies by more than the front adds, so CPU time is taken.

    The engine takes half a second, in which onebit also does what it does when idle. That is measured apart.
    """
    body = json.dumps(_agent_request(180)).encode()
    template = ["--", "--chat-template-file", tiny_models.template_file("Qwen3.5-4B")]
    with running(onebit("serve", *_options(rig), "-np", 2, "-c", 81920, *template)) as front:
        client, busy, idle = Client(front.port), [], []
        client.post("/v1/messages", body)
        for _ in range(21):
            before, began = front.cpu_seconds(), time.perf_counter()
            client.post("/v1/messages", body)
            after = front.cpu_seconds()
            time.sleep(time.perf_counter() - began)
            busy.append((after - before) * 1000)
            idle.append((front.cpu_seconds() - after) * 1000)
    cost = median(busy) - median(idle)
    figure = f"{median(busy):.1f} ms of CPU, less {median(idle):.1f} ms in as long a pause: {cost:.1f} ms"
    report(f"an agent's request of {len(body) // 1000} KB", figure, cost <= 10, "10 ms")


def events(rig: Rig) -> None:
    body = _ONE_TOKEN | {"max_tokens": 1000, "stream": True, "ignore_eos": True}
    with _fronts(rig) as fronts:
        samples: dict[str, list[float]] = {name: [] for name in fronts if name != "bare"}
        for _ in range(5):
            for name in samples:
                before = fronts[name].cpu_seconds()
                count = Client(fronts[name].port).post("/v1/completions", body).count(b"data: ")
                samples[name].append((fronts[name].cpu_seconds() - before) / count * 1e6)
    cost = {name: median(each) for name, each in samples.items()}
    ratio = cost["onebit"] / cost["nginx"]
    text = ", ".join(f"{name} {each:.0f} µs" for name, each in cost.items())
    report("CPU for each event", f"{text}; {ratio:.1f}x nginx", ratio <= 4, "4x")


def _peak_mib(front: Front) -> float:
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{front.pid}/status").read_text())[1]) / 1024


def load(rig: Rig) -> None:
    with running(onebit("serve", *_options(rig))) as front:
        client, resident = Client(front.port), []
        for at in range(1, 20001):
            client.post("/v1/completions", _ONE_TOKEN | {"stream": at % 2 == 0})
            if at in (2000, 10000, 20000):
                resident.append(front.resident_mib())
        flat = resident[-1] <= 100 and resident[-1] - resident[0] < 2
        report(
            "resident after 2,000, 10,000 and 20,000 requests",
            ", ".join(f"{r:.1f} MiB" for r in resident),
            flat,
            "100 MiB, flat",
        )

        together = Barrier(500)

        def stream(_: int) -> bool:
            body = _ONE_TOKEN | {"max_tokens": 32, "stream": True, "ignore_eos": True}
            together.wait()
            return Client(front.port).post("/v1/completions", body).endswith(b"[DONE]\n\n")

        with ThreadPoolExecutor(500) as pool:
            whole = sum(pool.map(stream, range(500)))
        report(
            "500 streams at once on 4 slots",
            f"{whole} whole, peak {_peak_mib(front):.0f} MiB",
            whole == 500,
            "all",
        )

        costs = []  # The bulk is sent as an image would be, since so much text is refused.
        for mib in (5, 10, 25, 50):
            Path(f"/proc/{front.pid}/clear_refs").write_text("5")
            base, before = front.resident_mib(), front.cpu_seconds()
            Client(front.port).post(
                "/v1/completions", json.dumps(_ONE_TOKEN | {"data": "x" * (mib << 20)}).encode()
            )
            costs.append((front.cpu_seconds() - before) * 1000 / mib)
            report(
                f"a body of {mib} MiB",
                f"{costs[-1] * mib:.0f} ms of CPU, +{_peak_mib(front) - base:.0f} MiB at the peak",
            )
        report(
            "CPU for each MiB, 50 against 5",
            f"{costs[-1] / costs[0]:.2f}x",
            costs[-1] < 1.5 * costs[0],
            "linear",
        )
