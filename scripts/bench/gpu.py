"""The benchmarks for a GPU. No model need be downloaded: it writes real shapes with random weights.

python -m scripts.bench.gpu PATCHED_SERVER PLAIN_SERVER LLAMA_CPP_MODELS_FOLDER [--parts cliffs drafts]
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from onebit.verify.agent_script import AgentShape
from scripts import random_model, shapes
from scripts.bench import agents, sharing

MODELS = {
    "plain": (shapes.qwen3(), "qwen2", "Qwen-Qwen3-0.6B"),
    "hybrid": (shapes.delta_net(mtp=True), "qwen35", "Qwen3.5-4B"),
    "experts": (shapes.mixture_of_experts(layers=16), "qwen2", "Qwen-Qwen3-0.6B"),
}
PARTS = ("cliffs", "drafts", "shared", "agents")
_UNIT = 1000


def written(name: str, folder: Path, vocabularies: Path) -> Path:
    if not (model := folder / f"{name}.gguf").exists():
        shape, vocabulary, template = MODELS[name]
        tokenizer = random_model.read_tokenizer(vocabularies / f"ggml-vocab-{vocabulary}.gguf")
        # The real models have these two tokens. The tree's vocabulary files have padding in their place.
        tokenizer[random_model.TOKENS][-2:] = ["<think>", "</think>"]
        text = (vocabularies / "templates" / f"{template}.jinja").read_text()
        random_model.write_with(model, shape, tokenizer, text)
    return model


def run(part: str, name: str, setup: sharing.Setup) -> None:
    print(f"\n== {part}, {name}", flush=True)
    if part == "cliffs":
        sharing.cliffs(setup, 20000)
    elif part == "shared":
        sharing.shared_workload(setup, _UNIT)
    elif part == "agents":
        in_turn = AgentShape(unit=_UNIT)
        targets = {in_turn: 1.4, replace(in_turn, agents=1): 0.98, replace(in_turn, order="at-once"): 2.0}
        agents.side_by_side(setup.patched, setup.model, setup.device, targets, setup.repeats)
    elif name == "hybrid":
        sharing.drafts(setup)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patched", type=Path)
    parser.add_argument("plain", type=Path, help="built with --no-patches")
    parser.add_argument("vocabularies", type=Path, help="the pinned tree's models/")
    parser.add_argument("--device", default="vulkan")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--earlier", type=Path, help="an earlier onebit's program, for the shared workload")
    parser.add_argument("--folder", type=Path, help="where to keep the models, or find them")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.models:
            model = written(name, given.folder or Path(scratch), given.vocabularies)
            setup = sharing.Setup(
                model, given.device, given.patched, given.plain, given.repeats, given.earlier
            )
            for part in given.parts:
                run(part, name, setup)


if __name__ == "__main__":
    main()
