"""What the planner is told."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from onebit.config.devices import DeviceProfile
from onebit.config.layers import Stack
from onebit.host.machine import Gpu, Machine
from onebit.models.facts import ModelFacts
from onebit.plan.pools import Accelerator
from onebit.plan.values import EngineInfo, Notice
from onebit.planning.vocabulary import Vocabulary


@dataclass(frozen=True)
class EngineFacts(EngineInfo):
    vocabulary: Vocabulary | None = field(default=None, compare=False)
    """None for an engine that is not built yet."""
    backends: tuple[str, ...] = ()
    """The back ends that its record or its libraries show."""

    def accepts(self, name: str, value: str | None = None) -> bool:
        """An engine that cannot be asked is taken to be like the pin."""
        if self.vocabulary is None:
            return True
        spec = self.vocabulary.find(name)
        return bool(spec and not spec.removed and (not value or not spec.choices or value in spec.choices))


@dataclass(frozen=True)
class Facts:
    name: str
    stack: Stack
    device: DeviceProfile
    device_why: str
    engine: EngineFacts
    machine: Machine
    model: ModelFacts
    accelerators: tuple[Accelerator, ...] = ()
    """In the order of `--device`: workers, then local GPUs. Empty on the CPU. See `may_choose_gpus`."""
    draft: ModelFacts | None = None
    projector: ModelFacts | None = None
    inherited: Mapping[str, str] = field(default_factory=dict)
    libhsa: Path | None = None
    kept_cache_dir: Path | None = None
    notices: tuple[Notice, ...] = ()
    gathered_at: float = 0.0
    """On the monotonic clock."""
    may_choose_gpus: bool = False
    """Whether the local accelerators are on offer, best first. Otherwise all of them are to be used."""
    other_gpus: tuple[Accelerator, ...] = ()
    """Cards that are left out, and that `--gpu all` would add."""

    @property
    def gpu(self) -> Gpu | None:
        return next((each.gpu for each in self.accelerators if each.gpu), None)
