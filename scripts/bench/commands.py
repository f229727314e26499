"""How long commands take, as whole processes."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import psutil

from scripts.bench.rig import Rig, onebit, report
from tests.support import headers

_BARE_TYPER = "import typer\napp = typer.Typer()\n@app.command()\ndef main() -> None: ...\napp()"


def _seconds(*commands: list[str]) -> list[float]:
    """Medians of eleven runs in turn, after one that fills the caches."""

    def once(command: list[str]) -> float:
        began = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - began

    rounds = [[once(command) for command in commands] for _ in range(12)]
    return [median(each) for each in zip(*rounds[1:], strict=True)]


def _until_launch(command: list[str]) -> float:
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        while not (children.read_text() if children.exists() else psutil.Process(process.pid).children()):
            assert process.poll() is None
            time.sleep(0.005)
        elapsed = time.perf_counter() - began
        process.terminate()
    return elapsed


def run(rig: Rig) -> None:
    vocabulary = headers.vocabulary(250_000) | {"tokenizer.ggml.merges": [f"a {at}" for at in range(250_000)]}
    experts = [(f"blk.{at % 64}.expert{at}.weight", (64, 64), headers.F16) for at in range(1200)]
    large = headers.model(rig.folder / "large.gguf", gib=100, layers=64, tensors=experts, general=vocabulary)
    options = ("--llama-server", rig.engine, "--device", "cpu")
    (plan,) = _seconds(onebit("plan", large, *options, "--no-memory-check"))
    report("plan, 100 GiB with 250k tokens and merges", f"{plan:.2f} s", plan <= 0.7, "0.7 s")

    bare, root, serve = _seconds(
        [sys.executable, "-c", _BARE_TYPER, "--help"], onebit("--help"), onebit("serve", "--help")
    )
    report("--help", f"{root:.2f} s, {root / bare:.2f}x a bare Typer app's", root <= 2 * bare, "2x")
    report("serve --help", f"{serve:.2f} s, {serve / bare:.2f}x", serve <= 2 * bare, "2x")

    for at in range(200):
        headers.model(rig.folder / "models" / f"model-{at}.gguf", gib=4, layers=48)
    (models,) = _seconds(onebit("models"))
    report("models, 200 files", f"{models:.2f} s", models <= 1, "1 s")

    launch = median(_until_launch(onebit("serve", rig.model, *options, "--port", 0)) for _ in range(7))
    report("from `serve` to the engine's launch", f"{launch:.2f} s", launch <= 1, "1 s")
