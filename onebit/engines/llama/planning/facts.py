"""What the planner is told."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from onebit.config.devices import STRICTEST_HRX_PIN, DeviceProfile, Rule
from onebit.config.layers import Stack
from onebit.engines.llama.planning.flag_table import FlagTable
from onebit.host.machine import Gpu, Machine
from onebit.models.facts import ModelFacts
from onebit.plan.pools import Accelerator
from onebit.plan.values import EngineInfo, Notice


@dataclass(frozen=True)
class EngineFacts(EngineInfo):
    flag_table: FlagTable | None = field(default=None, compare=False)
    """None for an engine that is not built yet."""
    backends: tuple[str, ...] = ()
    """The back ends that its record or its libraries show."""

    def accepts(self, name: str, value: str | None = None) -> bool:
        """An engine that cannot be asked is taken to be like the pin."""
        if self.flag_table is None:
            return True
        spec = self.flag_table.find(name)
        return bool(spec and not spec.removed and (not value or not spec.choices or value in spec.choices))

    def has_patch_for(self, name: str) -> bool:
        """Whether it has this flag of onebit's patches. One that is not built yet will, if it is upstream's."""
        return self.accepts(name) and (self.flag_table is not None or self.family == "upstream")

    def pin_for_rules(self, device: str) -> str | None:
        has_hrx = "hrx" in (device, self.family, *self.backends)
        return self.pin or (STRICTEST_HRX_PIN if has_hrx else None)

    def rules_on(self, device: DeviceProfile, stack: Stack) -> list[Rule]:
        """The rules that concern this engine. If its family is unknown, it is the one that the settings need."""
        pin, family = self.pin_for_rules(device.name), self.family or stack.settings.family
        return [
            rule
            for rule in device.rules
            if (pin in rule.pins or not rule.pins) and pin not in rule.except_pins
            if rule.family in (None, family)
        ]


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
    user_config: Path | None = None
    """The user's own config.ini for llama.cpp, if there is one."""
    system_config: Mapping[str, Path] = field(default_factory=dict)
    """Each key that the machine's config.ini sets, with that file."""
    kept_cache_dir: Path | None = None
    notices: tuple[Notice, ...] = ()
    gathered_at: float = 0.0
    """On the monotonic clock."""
    may_choose_gpus: bool = False
    """Whether the local accelerators are on offer, best first. Otherwise all of them are to be used."""
    other_gpus: tuple[Accelerator, ...] = ()
    """Cards that are left out, and that `--gpu all` would add."""

    @property
    def rules(self) -> list[Rule]:
        return self.engine.rules_on(self.device, self.stack)

    @property
    def gpu(self) -> Gpu | None:
        return next((each.gpu for each in self.accelerators if each.gpu), None)
