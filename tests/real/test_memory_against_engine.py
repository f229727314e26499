"""The planner's sums and choices against the pinned engine: the running server, and llama-fit-params."""

import re
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from onebit.plan.pools import Accelerator
from scripts import hollow_model, shapes
from scripts.check_memory import Case, measure
from scripts.hollow_model import Type
from tests.support import tiny_models
from tests.support.planning import plan_for, value
from tests.support.serving import free_port, until

MIB, GIB = 1 << 20, 1 << 30
VOCABULARY = 32768


def wide(kind, width=4096, **sizes):
    """A model of over 1 GiB that is quick to run, since most of it is embeddings and caches."""
    shape = tiny_models.SHAPES[kind](tiny_models.Sizes(width=width, ffn=32, window=64, **sizes))
    ends = ("token_embd.weight", "output.weight")
    tensors = [(name, (width, VOCABULARY) if name in ends else size) for name, size in shape.tensors]
    return shapes.Shape(shape.architecture, shape.keys | {"vocab_size": VOCABULARY}, tensors)


def short_chat(shape, turns=3, **more):
    settings = {"threads": 1, "ctx_per_slot": 32768, "ubatch_size": 64} | more.pop("settings", {})
    sizes = {"first_message": 64, "turn": 1, "turns": turns, "fills_context": False, "image_side": 64}
    return Case(shape, Type.F32, settings=settings, **sizes, **more)


CASES = {
    "plain": lambda: short_chat(wide("plain"), turns=1),
    "moe": lambda: short_chat(wide("moe"), turns=1),
    "mla": lambda: short_chat(wide("mla"), turns=1),
    "sliding-window": lambda: short_chat(wide("sliding-window")),
    "hybrid": lambda: short_chat(wide("hybrid", state=128)),
    "draft": lambda: short_chat(wide("plain"), turns=1, draft=wide("plain", width=256)),
    "projector": lambda: short_chat(
        wide("plain"),
        turns=1,
        projector=shapes.projector("gemma3", 4096, layers=1, width=64, ffn=2048),
        settings={"ubatch_size": 256},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_plan_is_never_under_the_servers_peak_and_at_most_a_tenth_over(engine, name):
    found = measure(CASES[name](), engine)
    parts = found.plan.memory.parts
    assert found.plan.model.size >= GIB
    assert 1 <= found.ratio <= 1.1
    if name != "draft":
        allocated = found.buffers["KV"] + found.buffers["RS"]
        assert parts["kv"] + parts["state"] == pytest.approx(allocated, rel=0.01)


@pytest.mark.parametrize("kind", ["hybrid", "sliding-window"])
def test_a_long_chat_keeps_no_more_checkpoints_than_were_planned(engine, kind):
    shape = wide(kind, width=64, state=128, head=128, heads=2, kv_heads=2)
    found = measure(short_chat(shape, turns=22, settings={"ctx_per_slot": 4096, "parallel": 1}), engine)
    made = re.findall(r"created context checkpoint (\d+) of .* size = ([\d.]+) MiB", found.log)
    most, size = max(int(count) for count, _ in made), max(float(mib) for _, mib in made) * MIB
    assert len(made) > 32
    assert most * size == pytest.approx(found.plan.memory.checkpoints, rel=0.02)


def test_a_large_vocabulary_and_a_projector_are_planned_as_the_server_allocates(engine):
    gemma = shapes.sliding_window(layers=2)
    gemma.keys["attention.sliding_window_pattern"] = 2
    projector = shapes.projector("gemma3", layers=1, width=64, ffn=64)
    case = Case(
        gemma, projector=projector, settings={"threads": 1}, turns=0, fills_context=False, image_side=0
    )
    found = measure(case, engine)
    text_buffer = float(re.search(r"compute buffer size = +([\d.]+)", found.log)[1]) * MIB
    assert value(found.plan.argv, "-ub") is None
    assert text_buffer <= found.plan.memory.parts["compute"] <= text_buffer * 1.25


REAL_SHAPES = {
    "plain": shapes.qwen3,
    "sliding-window": shapes.sliding_window,
    "mla": shapes.latent_attention,
    "delta-net": shapes.delta_net,
    "gpt-oss": lambda: shapes.gpt_oss(24, 32),
    "nemotron-h": shapes.nemotron_h,
    "qwen4exp": lambda: shapes.flash_next(table_rows=1600),
}


def fit_params(engine, *words):
    done = subprocess.run(
        [engine.with_name("llama-fit-params"), *words], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@pytest.mark.parametrize("launch", ["-np 4 -c 65536 -ctk q8_0 -ctv q8_0 -fa on", "-np 3 -c 20000 -ub 2048"])
@pytest.mark.parametrize("name", REAL_SHAPES)
def test_weights_and_caches_of_real_shapes_are_the_engines(tmp_path, engine, name, launch):
    shape, words = REAL_SHAPES[name](), [*launch.split(), "--no-repack"]
    path = hollow_model.write(tmp_path / "m.gguf", shape)
    weights, caches, _ = map(int, fit_params(engine, "-m", path, "--fit-print", "on", *words).split()[-3:])
    parts = plan_for(hollow_model.facts(shape), ram=256, args=words).memory.parts
    assert parts["weights"] / MIB == pytest.approx(weights, abs=2)
    assert (parts["kv"] + parts["state"]) / MIB == pytest.approx(caches, rel=0.01)


@contextmanager
def two_devices(engine):
    """Two CPU workers, which the engine places layers on as it would on cards."""
    with ExitStack() as stack:
        ports = []
        for _ in range(2):
            ports.append(port := free_port())
            command = [engine.with_name("ggml-rpc-server"), "-H", "127.0.0.1", "-p", str(port), "-t", "1"]
            worker = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
            stack.callback(worker.kill)
            until(lambda port=port: _listens(port))
        yield ",".join(f"127.0.0.1:{port}" for port in ports)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def cards(*sizes):
    return [Accelerator(f"RPC{at}", "", size * GIB) for at, size in enumerate(sizes)]


def test_the_engine_puts_on_each_device_what_the_plan_says(tmp_path, engine):
    shape = shapes.mixture_of_experts()
    path, model = hollow_model.write(tmp_path / "m.gguf", shape), hollow_model.facts(shape)
    with two_devices(engine) as endpoints:
        found = plan_for(model, cards(16, 8))
        placing = [
            word for name in ("-c", "-ngl", "-ts", "--n-cpu-moe") for word in (name, value(found.argv, name))
        ]
        lines = fit_params(engine, "-m", path, "--rpc", endpoints, "--fit-print", "on", *placing).splitlines()
    for (_, planned), line in zip(found.memory.demand.devices, lines, strict=False):
        weights, caches, _ = (int(each) * MIB for each in line.split()[1:])
        assert 0 < planned - weights - caches < 600 * MIB


@pytest.mark.parametrize("sizes", [(16,), (12, 12)])
def test_about_as_many_experts_stay_in_ram_as_with_the_engines_own_fit(tmp_path, engine, sizes):
    shape = shapes.mixture_of_experts()
    path = hollow_model.write(tmp_path / "m.gguf", shape)
    ours = plan_for(hollow_model.facts(shape), cards(*sizes))
    with two_devices(engine) as endpoints:
        devices = ["--rpc", endpoints, "--device", ",".join(each.id for each in cards(*sizes))]
        listed = fit_params(engine, *devices[:2], "--list-devices")
        free = int(re.search(r"RPC0: .* (\d+) MiB free", listed)[1])
        # A margin of all but the card's size, and the 1.5 GiB that onebit leaves, makes a worker that card.
        margins = ",".join(str(free - size * 1024 + 1536) for size in sizes)
        chosen = fit_params(engine, "-m", path, *devices, "-c", "65536", "--fit-target", margins)
    assert ours.placement.expert_layers_in_ram == pytest.approx(chosen.count("=CPU"), abs=2)
