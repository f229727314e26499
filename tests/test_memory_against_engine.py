"""The estimate against the engine's own figures, from llama-fit-params on the CPU."""

import os
import re
import subprocess

import pytest

from onebit.app.prepare import make_plan
from onebit.config.layers import Layer, Stack
from scripts import shapes
from tests import headers

MIB = 1 << 20
SHAPES = {
    "plain 0.6B": lambda: shapes.qwen3(28, 1024, 3072, 16),
    "plain 4B": shapes.qwen3,
    "sliding window": shapes.sliding_window,
    "MoE": shapes.mixture_of_experts,
    "MLA": shapes.latent_attention,
    "delta-net": shapes.delta_net,
}
LAUNCHES = [
    "-np 1 -c 4096",
    "-np 4 -c 65536 -ctk q8_0 -ctv q8_0 -fa on",
    "-np 3 -c 20000 -ub 2048",
    "-np 1 -c 32768 -fa off",
    "-np 2 -c 131072 -ub 128",
]


def write(folder, name):
    shape, kind = SHAPES[name](), headers.F16 if name == "plain 0.6B" else headers.Q8_0
    tensors = [
        (n, dims, kind if len(dims) > 1 and dims[0] % 32 == 0 and "gate_inp" not in n else headers.F32)
        for n, dims in shape.tensors
    ]
    return headers.write(
        folder / "m.gguf", shape.architecture, shape.keys, tensors, {"tokenizer.ggml.model": "none"}
    )


def estimate(path, words):
    given = {"model": str(path), "device": "cpu", "args": tuple(words), "memory_check": False}
    return make_plan(Stack((Layer("test", given),)), strict=False).memory


def compare(folder, engine, name, launch):
    """Our KV plus state and our total, each as a multiple of the engine's."""
    path = write(folder, name)
    words = [*launch.split(), "--no-repack"]  # Which types are repacked depends on the CPU.
    command = [engine.with_name("llama-fit-params"), "-m", path, "--fit-print", "on", *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    weights, context, compute = (int(each) * MIB for each in done.stdout.split()[-3:])
    memory = estimate(path, words)
    return (memory.parts["kv"] + memory.parts["state"]) / context, memory.total_bytes / (
        weights + context + compute
    )


@pytest.mark.parametrize("launch", LAUNCHES)
@pytest.mark.parametrize("name", SHAPES)
def test_the_estimate_is_close_to_the_engine_and_never_under(tmp_path, engine, name, launch):
    context, total = compare(tmp_path, engine, name, launch)
    assert context == pytest.approx(1, abs=0.02)
    assert 1 <= total <= 1.15


@pytest.mark.parametrize("name", ["sliding window", "delta-net"])
def test_a_shared_pool_matches_what_the_server_allocates(tmp_path, engine, name):
    """llama-fit-params has no -kvu, so these figures come from the server's own log."""
    path, words = write(tmp_path, name), ["-np", "3", "-c", "12000", "-kvu"]
    quiet = ["-lv", "4", "-fit", "off", "--no-warmup", "--no-repack", "--host"]
    command = [engine, "-m", path, *words, *quiet, f"{os.environ['XDG_RUNTIME_DIR']}/x.sock"]
    allocated = 0.0
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        for line in server.stdout:
            allocated += sum(map(float, re.findall(r"(?:KV|RS) buffer size = +([\d.]+) MiB", line)))
            if "compute buffer size" in line:
                break
        server.kill()
    memory = estimate(path, words)
    assert (memory.parts["kv"] + memory.parts["state"]) / MIB == pytest.approx(allocated, rel=0.02)
