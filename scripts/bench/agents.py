"""Coding agents' work: through onebit against the bare engine, each with its own defaults and the same context.

For a GPU, where no model can be downloaded, this writes 4B shapes with random weights:

    python -m scripts.bench.agents BINARY LLAMA_CPP_MODELS_FOLDER --device vulkan
"""

import argparse
import math
import tempfile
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
from scripts import random_model, shapes
from scripts.bench.rig import Rig, onebit, report, running
from tests.support import tiny_models

SLOTS = 4


@contextmanager
def client_of(command: list[object]) -> Iterator[Client]:
    with running(command) as front, connect(f"http://127.0.0.1:{front.port}") as http:
        yield discover(http).client


def _context(shape: AgentShape) -> int:
    return SLOTS * math.ceil(shape.context_needed / 1024) * 1024


def _medians(runs: Sequence[AgentRun]) -> str:
    ratio, seconds, wait, p95 = (
        median(getattr(run, name) for run in runs) for name in ("ratio", "seconds", "wait_median", "wait_p95")
    )
    return f"{ratio:.2f} of the least, {seconds:.1f} s, first token after {wait:.2f} s (p95 {p95:.2f})"


def _empty_slots(client: Client) -> None:
    """Replaces the last run's conversations by a word each, so that every run starts as on a fresh server."""
    for slot in range(SLOTS):
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "id_slot": slot}
        client.http.post("/v1/chat/completions", json=body).raise_for_status()


def side_by_side(
    engine: Path, model: Path, device: str, targets: dict[AgentShape, float], pairs: int, *shared: object
) -> None:
    """Both stay up throughout, and take turns to go first. A short run warms their shaders up."""
    context = ("-c", max(map(_context, targets)))
    layers = ("-ngl", 0 if device == "cpu" else 99)
    bare = [engine, "-m", model, "--metrics", *context, *layers, *shared]
    served = onebit(
        "serve", model, "--llama-server", engine, "--device", device, "-np", SLOTS, *context, *shared
    )
    with client_of(bare) as theirs, client_of(served) as ours:
        first = next(iter(targets))
        warm_up = replace(first, order="at-once", unit=first.unit // 4, turns=2)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda client: run_agents(client, warm_up, "warm-up"), (theirs, ours)))
        for shape, target in targets.items():
            runs: dict[Client, list[AgentRun]] = {theirs: [], ours: []}
            for pair in range(pairs):
                for client in (ours, theirs) if pair % 2 else (theirs, ours):
                    _empty_slots(client)
                    runs[client].append(run_agents(client, shape, pair))
            ratios = [slow.seconds / fast.seconds for slow, fast in zip(*runs.values(), strict=True)]
            print(
                f"{model.stem}, {shape.label}\n  bare:   {_medians(runs[theirs])}\n  onebit: {_medians(runs[ours])}"
            )
            speed = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            report("  times as fast", speed, median(ratios) >= target, str(target))
        slow, fast = (run_agents(client, first, "unemptied").seconds for client in (theirs, ours))
        print(f"{first.label}, after the last run with no emptying: {fast:.1f} s against {slow:.1f} s")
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
    at_once, context = replace(four, order="at-once"), _context(four)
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


def on_a_gpu() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=Path)
    parser.add_argument("models", type=Path, help="the pinned tree's models/, for vocabularies and templates")
    parser.add_argument("--device", default="vulkan")
    parser.add_argument("--unit", type=int, default=1000)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--only", choices=("plain", "hybrid"))
    given = parser.parse_args()
    models = {
        "plain": (shapes.qwen3(), "qwen2", "Qwen-Qwen3-0.6B"),
        "hybrid": (shapes.delta_net(), "qwen35", "Qwen3.5-4B"),
    }
    in_turn = AgentShape(unit=given.unit)
    targets = {in_turn: 1.4, replace(in_turn, agents=1): 0.98, replace(in_turn, order="at-once"): 2.0}
    for name in [given.only] if given.only else models:
        shape, vocabulary, template = models[name]
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder, f"{name}.gguf")
            tokenizer = random_model.read_tokenizer(given.models / f"ggml-vocab-{vocabulary}.gguf")
            # The real models have these two tokens. The tree's vocabulary files have padding in their place.
            tokenizer[random_model.TOKENS][-2:] = ["<think>", "</think>"]
            text = (given.models / "templates" / f"{template}.jinja").read_text()
            random_model.write_with(model, shape, tokenizer, text)
            side_by_side(given.engine, model, given.device, targets, given.pairs)


if __name__ == "__main__":
    on_a_gpu()
