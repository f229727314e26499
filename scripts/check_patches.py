"""Prove that slots with gaps between them get the logits that each gets alone, for every architecture.

    python -m scripts.check_patches

The pinned tree's test-llama-archs writes a tiny model of each, and scripts/gaps.cpp compares, in f32.
Run it after a change of pin or patch.
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from scripts import testbed
from scripts.check_architectures import compiled, write_models

SOURCE = Path(__file__).with_name("gaps.cpp")
_TOLERANCE = 2e-6
"""Of the largest logit. Attention weighs little in some of these models, so a looser one would miss a wrong slot."""
_LOOSER = {"gemma4-dense": 1e-3}
"""It differs by 2e-4 under any batching, without the patches too."""


def compare(program: Path, model: Path) -> dict[str, Any]:
    env = os.environ | {"GGML_NO_BACKTRACE": "1"}
    done = subprocess.run([program, model], capture_output=True, text=True, timeout=600, env=env)
    failure = {"has_cache": True, "difference": float("inf"), "error": done.stderr[-200:]}
    return failure if done.returncode else json.loads(done.stdout)


def main() -> int:
    binaries = testbed.pinned_engine().parent
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(os.cpu_count()) as pool:
        write_models(binaries, folder := Path(name))
        program, models = compiled(SOURCE, binaries, folder), sorted(folder.glob("*.gguf"))
        results = zip(models, pool.map(lambda model: compare(program, model), models), strict=True)
        compared = {model.stem: found for model, found in results if found["has_cache"]}
    wrong = {
        name: found for name, found in compared.items() if found["difference"] > _LOOSER.get(name, _TOLERANCE)
    }
    for name, found in wrong.items():
        print(f"WRONG: {name}: {found}")
    apart = [
        name for name, found in compared.items() if name not in wrong and found["passes"] > found["steps"]
    ]
    print(f"{len(compared) - len(wrong)} of {len(compared)} models agree. These keep the old split:", *apart)
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
