"""Write the table in docs/memory.md: what the planner makes of five model shapes on four machines.

python -m scripts.placement_table
"""

import re
from pathlib import Path

from onebit.config.devices import device_profile
from onebit.config.files import write_atomic
from onebit.config.layers import Stack
from onebit.config.values import GIB
from onebit.engines.llama.planning.facts import EngineFacts, Facts
from onebit.engines.llama.planning.planner import plan
from onebit.errors import RefusedError
from onebit.host.machine import Machine
from onebit.models.facts import ModelFacts
from onebit.plan.pools import Accelerator
from scripts import hollow_model, shapes
from scripts.hollow_model import Type

PAGE = Path(__file__).parent.parent / "docs" / "memory.md"
_TABLE = re.compile(r"(?<=<!-- python -m scripts.placement_table -->\n)(\|.*\n)*")
_USUAL_CONTEXT = 65536  # The page says that each slot has this.


def _card(number: int, gib: float) -> Accelerator:
    return Accelerator(f"Vulkan{number}", "", int(gib * GIB))


# The RAM that Linux reports, in GiB, and the GPUs.
MACHINES = {
    "16 GB card": (62, (_card(0, 15.9),)),
    "Two 16 GB cards": (62, (_card(0, 15.9), _card(1, 15.9))),
    "32 GB card": (62, (_card(0, 31.9),)),
    "Strix Halo": (125, (Accelerator("Vulkan0", "", GIB // 2, 120 * GIB),)),
}
MODELS = {
    "Gemma 3 4B": (shapes.sliding_window, Type.Q8_0),
    "Qwen3.5-27B": (shapes.delta_net_27b, Type.Q6_K),
    "Qwen3-30B-A3B": (shapes.mixture_of_experts, Type.Q4_K),
    "Llama 3.3 70B": (shapes.llama_70b, Type.Q4_K),
    "gpt-oss-120b": (shapes.gpt_oss, Type.MXFP4),
}


def _cell(model: ModelFacts, ram: int, gpus: tuple[Accelerator, ...]) -> str:
    engine, machine = EngineFacts(Path("llama-server"), family="upstream"), Machine(ram * GIB)
    facts = Facts(
        "m", Stack(()), device_profile("vulkan"), "", engine, machine, model, gpus, may_choose_gpus=True
    )
    try:
        found = plan(facts)
    except RefusedError:
        return "refused"
    placement, limits = found.placement, found.limits
    words = "1 slot" if limits.slots == 1 else f"{limits.slots} slots"
    if limits.ctx_per_slot < _USUAL_CONTEXT:
        words += " with less context"
    if placement.expert_layers_in_ram:
        return f"{words}, experts in RAM"
    return f"{words}, split" if placement.gpus > 1 else words


def table() -> str:
    rows = [["Model", *MACHINES], ["---"] * (len(MACHINES) + 1)]
    for name, (shape, kind) in MODELS.items():
        model = hollow_model.facts(shape(), kind)
        cells = [_cell(model, *machine) for machine in MACHINES.values()]
        rows.append([f"{name}, {kind.name}, {model.size / GIB:.0f} GiB", *cells])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    write_atomic(PAGE, _TABLE.sub(table(), PAGE.read_text()))
