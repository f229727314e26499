"""python -m scripts.bench [PART]...: measure side by side, and say of each target whether it is met."""

import compileall
import os
import sys
import tempfile
from pathlib import Path

import onebit
from scripts import random_model, shapes, testbed
from scripts.bench import agents, commands, kept, overhead, sharing, throughput, turns
from scripts.bench.rig import Rig

PARTS = {
    "commands": commands.run,
    "throughput": throughput.against_bare,
    "latency": overhead.latency,
    "large": overhead.agent_request,
    "events": overhead.events,
    "load": overhead.load,
    "reuse": agents.token_counts,
    "kept": kept.run,
    "agents": agents.wall_time,
    "sharing": sharing.on_the_cpu,
    "turns": turns.run,
}


def main() -> None:
    if unknown := set(sys.argv[1:]) - PARTS.keys():
        sys.exit(f"There is no part {', '.join(unknown)}. There are: {', '.join(PARTS)}.")
    compileall.compile_dir(Path(onebit.__file__).parent, quiet=1)  # As installing it does.
    engine, model = testbed.pinned_engine(), testbed.chat_model()
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"ONEBIT_HOME": folder, "HF_HOME": folder, "LLAMA_CACHE": folder}
        rig = Rig(Path(folder), engine, model, Path(folder, "small", "small.gguf"))
        rig.small_model.parent.mkdir()
        random_model.write(model, rig.small_model, shapes.qwen3(layers=1, width=64, ffn=64, heads=8))
        for name in sys.argv[1:] or PARTS:
            print(f"\n== {name} (load average {os.getloadavg()[0]:.1f})", flush=True)
            PARTS[name](rig)


main()
