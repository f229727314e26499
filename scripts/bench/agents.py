"""Coding agents' work: through onebit against the bare engine, each with its own defaults and the same context."""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median

import httpx

from onebit.bench.agents import AgentRun, AgentWork, run_agents
from onebit.engines.slots import MemoryFile
from onebit.verify.agent_script import SYSTEM_UNITS, AgentShape
from onebit.verify.client import Client, connect
from onebit.verify.target import discover
from scripts.bench.rig import Rig, onebit, report, running
from tests.support import tiny_models

SLOTS = 4


@contextmanager
def client_of(command: list[object]) -> Iterator[Client]:
    with running(command) as front, connect(f"http://127.0.0.1:{front.port}") as http:
        yield discover(http).client


def context_for(shape: AgentShape) -> int:
    return SLOTS * math.ceil(shape.context_needed / 1024) * 1024


def _medians(runs: Sequence[AgentRun]) -> str:
    ratio, seconds, wait, p95 = (
        median(getattr(run, name) for run in runs) for name in ("ratio", "seconds", "wait_median", "wait_p95")
    )
    return f"{ratio:.2f} of the least, {seconds:.1f} s, first token after {wait:.2f} s (p95 {p95:.2f})"


def empty_slots(client: Client) -> None:
    """Replaces the last run's conversations by a word each, so that every run starts as on a fresh server."""
    for slot in range(SLOTS):
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "id_slot": slot}
        client.http.post("/v1/chat/completions", json=body).raise_for_status()


def side_by_side(
    engine: Path, model: Path, device: str, targets: dict[AgentShape, float], pairs: int, *shared: object
) -> None:
    """Both stay up throughout, and take turns to go first. A short run warms their shaders up."""
    context = ("-c", max(map(context_for, targets)))
    layers = ("-ngl", 0 if device == "cpu" else 99)
    bare = [engine, "-m", model, "--metrics", *context, *layers, *shared]
    served = onebit(
        "serve",
        model,
        "--llama-server",
        engine,
        "--device",
        device,
        "-np",
        SLOTS,
        *context,
        "--spec",
        "none",
        *shared,
    )
    with client_of(bare) as theirs, client_of(served) as ours:
        first = next(iter(targets))
        warm_up = replace(first, order="at-once", unit=first.unit // 4, turns=2)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda client: run_agents(client, warm_up, "warm-up"), (theirs, ours)))
        for shape, target in targets.items():
            runs: dict[Client, list[AgentRun]] = {theirs: [], ours: []}
            is_short = shape.agents == 1 and device != "cpu"
            for pair in range(4 * pairs if is_short else pairs):
                for client in (ours, theirs) if pair % 2 else (theirs, ours):
                    empty_slots(client)
                    runs[client].append(run_agents(client, shape, pair))
            ratios = [slow.seconds / fast.seconds for slow, fast in zip(*runs.values(), strict=True)]
            print(
                f"{model.stem}, {shape.label}\n  bare:   {_medians(runs[theirs])}\n  onebit: {_medians(runs[ours])}"
            )
            speed = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            report("  times as fast", speed, median(ratios) >= target, str(target))
        pauses(ours, SYSTEM_UNITS * first.unit)


def pauses(served: Client, tokens: int) -> None:
    """Shows what another client's stream feels of a prefill, a save and a restore. It asks the engine directly."""
    socket = Path(served.http.get("/onebit/status").json()["models"][0]["engine_socket"])
    steps = {
        "computing": ("/completion", {"prompt": [1000] * tokens, "n_predict": 0, "id_slot": 1}),
        "saving": ("/slots/1?action=save", {"filename": "bench"}),
        "restoring": ("/slots/2?action=restore", {"filename": "bench"}),
    }
    endless = {"prompt": "One, two,", "stream": True, "ignore_eos": True, "id_slot": 0}
    file = MemoryFile()
    (link := socket.with_name("bench")).symlink_to(file.path)
    transport = httpx.HTTPTransport(uds=str(socket))
    with httpx.Client(transport=transport, base_url="http://localhost", timeout=600) as engine:
        for name, (path, body) in steps.items():
            with engine.stream("POST", "/completion", json=endless) as stream, ThreadPoolExecutor() as pool:
                lines = filter(None, stream.iter_lines())
                next(lines)
                times, step = [time.perf_counter()], pool.submit(engine.post, path, json=body)
                while not step.done():
                    next(lines)
                    times.append(time.perf_counter())
            step.result().raise_for_status()
            longest = max(after - before for before, after in pairwise(times))
            print(
                f"  {name} {tokens} tokens: {times[-1] - times[0]:.2f} s; a stream paused up to {longest:.2f} s"
            )
    link.unlink()
    file.close()


def wall_time(rig: Rig) -> None:
    """With the workload's own prompts, and with short ones, beside which onebit's fixed costs weigh more."""
    for shape, pairs in ((AgentShape(), 2), (AgentShape(unit=50), 5)):
        print(f"With a unit of {shape.unit} tokens:")
        side_by_side(rig.engine, rig.model, "cpu", {shape: 2.0, replace(shape, agents=1): 0.98}, pairs)


def _count(client: Client, where: str, shape: AgentShape, most: float) -> None:
    ratio = run_agents(client, shape).ratio
    report(f"{where}, {shape.label}", f"{ratio:.3f}", ratio <= most, f"at most {most}")


def token_counts(rig: Rig) -> None:
    """Tokens computed over the least possible. Those do not depend on the model's size, so it is a tiny one."""
    four = AgentShape()
    at_once, context = replace(four, order="at-once"), context_for(four)
    for kind in ("plain", "hybrid", "sliding-window"):
        engine = ("--llama-server", rig.engine, "--device", "cpu", "--threads", 1)
        serve = onebit("serve", tiny_models.model(kind), *engine)
        usual = [*serve, "-np", SLOTS, "-c", context]
        with client_of(usual) as client:
            for shape in (four, at_once):
                _count(client, kind, shape, 1.1)
            for shape in (replace(four, agents=8), replace(at_once, agents=8), four.among_helpers()):
                _count(client, kind, shape, 1.15)
        with client_of([*serve, "-np", 1, "-c", context // SLOTS]) as client:
            _count(client, f"{kind}, one slot", four, 1.15)
        with client_of([*serve, "-np", SLOTS, "-c", context // 2, "--", "-kvu"]) as client:
            for shape in (four, at_once):
                _count(client, f"{kind}, a pool for two", shape, 1.15)
        with client_of([*usual, "--keep-cache"]) as client:
            (work := AgentWork(client, four, kind)).run(client, turns=3)
        with client_of([*usual, "--keep-cache"]) as client:
            ratio = work.run(client, turns=1).ratio
            report(f"{kind}, the first turns after a restart", f"{ratio:.3f}", ratio <= 1.15, "at most 1.15")
