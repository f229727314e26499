"""Which device holds which layers, and how the engine works that out from its flags."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from onebit.engines.llama.planning.flags import Flags
from onebit.engines.llama.planning.weights import OVERRIDES
from onebit.plan.pools import Accelerator

ON_HOST = -1
"""Stands for the host wherever a device is given by its index."""


@dataclass(frozen=True)
class Layout:
    layers: int
    """The model's, and one more for its output."""
    devices: tuple[Accelerator, ...] = ()
    split: tuple[int, ...] = ()
    """How many layers each device holds. They hold the last ones, in order, and the CPU has the rest."""
    n_cpu_moe: int = 0
    """The experts of this many layers, from the first, stay in RAM. Those that the user placed do not count."""

    @cached_property
    def device_of_layer(self) -> list[int]:
        on_devices = [at for at, count in enumerate(self.split) for _ in range(count)]
        return [ON_HOST] * (self.layers - len(on_devices)) + on_devices

    @cached_property
    def in_use(self) -> list[int]:
        """The devices that hold a layer."""
        return [at for at, count in enumerate(self.split) if count]

    @property
    def has_integrated_gpu(self) -> bool:
        return any(each.integrated for each in self.devices)

    @property
    def draft_device(self) -> int:
        """A draft may use its target's output layer, so it goes to the last local device."""
        local = [at for at in self.in_use if not self.devices[at].worker]
        return (local or self.in_use or [ON_HOST])[-1]

    def index_of(self, device_id: str) -> int:
        return next(
            (at for at, each in enumerate(self.devices) if each.id.lower() == device_id.lower()), ON_HOST
        )


def layers_on_devices(flags: Flags, layers: int) -> int:
    asked = flags.number("-ngl", layers)
    return layers if asked < 0 else min(asked, layers)


def given_shares(flags: Flags) -> list[float]:
    """Those of -ts. Empty if it is absent or all zeros, when the engine ignores it."""
    shares = [float(each) for each in re.findall(r"\d{1,12}(?:\.\d+)?|\.\d+", flags.text("-ts"))]
    return shares if any(shares) else []


def placed_by_engine(flags: Flags, devices: Sequence[Accelerator]) -> bool:
    """Whether the user has left the placing to the engine's --fit, which gives up if any flag places weights."""
    if not devices or flags.text("-fit") == "off" or flags.text("-ngl", "auto") not in ("auto", "-1"):
        return False
    asked = flags.text("-ngl") == "auto" or any(flags.get(key) for key in ("-fit", "-fitc", "-fitt"))
    return asked and not given_shares(flags) and not any(flags.get(key) for key in OVERRIDES)


def picks_devices_by_position(flags: Flags) -> bool:
    """Whether the user's flags index the list of devices, which must then be in the engine's own order."""
    return any(flags.get(key) for key in ("-ts", "-sm", "-mg"))


def split_by_shares(count: int, shares: Sequence[float], devices: int) -> tuple[int, ...]:
    """Shares out `count` layers as the engine does."""
    kept = [*shares[:devices], *[0] * (devices - len(shares))]
    edges = list(accumulate(kept if any(kept) else [1] * devices))
    split = [0] * devices
    for at in range(count if devices else 0):
        split[min(bisect_right(edges, at * edges[-1] / count), devices - 1)] += 1
    return tuple(split)


def engine_layout(devices: Sequence[Accelerator], flags: Flags, layers: int) -> Layout:
    """What the engine does with these devices and flags, with its own fit off."""
    if flags.text("-sm") == "none":
        main = flags.number("-mg", 0)
        devices = [devices[main]] if 0 <= main < len(devices) else []
    shares = given_shares(flags) or [each.capacity or 1 for each in devices]
    return Layout(
        layers, tuple(devices), split_by_shares(layers_on_devices(flags, layers), shares, len(devices))
    )
