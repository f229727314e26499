"""Where a model's weights are, in terms that a user can choose by."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Placement:
    layers: int
    """The model's layers, and one more for its output."""
    split: tuple[int, ...] = ()
    """How many of them each of the plan's accelerators holds. Empty on the CPU."""
    expert_layers: int = 0
    """Layers that have experts. 0 for a dense model."""
    expert_layers_in_ram: int = 0
    """Layers on a GPU whose experts stay in RAM."""
    ram_share: float = 0.0
    """Of the weights that each new token reads, the share that the CPU reads from RAM."""
    integrated: bool = False
    """The GPU is an integrated one, whose memory is no faster than the CPU's."""
    by_engine: bool = False
    """The engine's own fit places the model as it loads, and these figures are a forecast."""
    gpu_choices: tuple[str, ...] = ()
    """The discrete GPUs that onebit chose among, as values for `--gpu`. Empty where the user chose."""

    @property
    def gpus(self) -> int:
        return sum(count > 0 for count in self.split)

    @property
    def layers_on_cpu(self) -> int:
        return self.layers - sum(self.split)

    @property
    def summary(self) -> str:
        """A few words, for a table."""
        if not self.gpus:
            return "CPU"
        parts = ["1 GPU" if self.gpus == 1 else f"{self.gpus} GPUs"]
        if self.expert_layers_in_ram:
            parts.append(f"experts of {self.expert_layers_in_ram}/{self.expert_layers} layers in RAM")
        if self.layers_on_cpu:
            parts.append(f"{self.layers_on_cpu}/{self.layers} layers on the CPU")
        return ", ".join(parts)

    @property
    def cost(self) -> str:
        """What this gives up against a model that is whole on one GPU. Empty if nothing."""
        share = f"{max(self.ram_share, 0.01):.0%}"
        if self.gpus and self.ram_share and self.integrated:
            return f"For each token the CPU, which is slower than the GPU, works through {share} of the weights in use."
        if self.gpus and self.ram_share:
            return (
                f"For each token the CPU reads {share} of the weights in use from RAM, "
                "which is several times slower than a GPU's memory."
            )
        if self.gpus > 1:
            return "The GPUs work in turn, so an answer comes at about the speed of one."
        return ""

    def to_json(self) -> dict[str, Any]:
        return {
            **asdict(self),
            "layers_on_cpu": self.layers_on_cpu,
            "summary": self.summary,
            "cost": self.cost,
        }
