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

_ONE_TOKEN = {"model": "small", "prompt": "Hi", "max_tokens": 1, "temperature": 0}
_REQUESTS = {"/tokenize": {"model": "small", "content": "Hello there"}, "/v1/completions": _ONE_TOKEN}


def _options(rig: Rig) -> list[object]:
    return [
        rig.small_model,
        "--llama-server",
        rig.engine,
        "--device",
        "cpu",
        "-np",
        4,
        "-c",
        16384,
        "--threads",
        1,
    ]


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
                        if turn and at:
                            samples[name].append((time.perf_counter() - began) * 1000)
                        time.sleep(0.001)
            bare = median(samples.pop("bare"))
            added = {name: median(each) - bare for name, each in samples.items()}
            ratio = added["onebit"] / added["router mode"]
            text = ", ".join(f"{name} +{ms:.2f} ms" for name, ms in added.items())
            report(f"{path} (bare {bare:.2f} ms)", f"{text}; {ratio:.2f}x router mode", ratio <= 1.5, "1.5x")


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

        costs = []
        for mib in (5, 10, 25, 50):
            Path(f"/proc/{front.pid}/clear_refs").write_text("5")
            base, before = front.resident_mib(), front.cpu_seconds()
            Client(front.port).post(
                "/v1/completions", json.dumps(_ONE_TOKEN | {"padding": "x" * (mib << 20)}).encode()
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
