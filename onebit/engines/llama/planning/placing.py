"""Choosing a layout for a context: one GPU, then several, then the fewest expert layers in RAM."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto
from math import inf
from typing import TypeVar

from onebit.config.values import GIB, MIB
from onebit.engines.llama.planning.facts import Facts
from onebit.engines.llama.planning.flags import Flags
from onebit.engines.llama.planning.layout import (
    Layout,
    given_shares,
    layers_on_devices,
    picks_devices_by_position,
    split_by_shares,
)
from onebit.engines.llama.planning.memory import MemoryNeeds
from onebit.engines.llama.planning.weights import Weights
from onebit.errors import UsageError
from onebit.plan.pools import Accelerator

_SPARE_ON_GPU = GIB
_MOST_SPARE_RAM = 12 * GIB
_STEPS_OF_FULLNESS = 1 << 15

Devices = tuple[Accelerator, ...]
T = TypeVar("T")


class Spare(Enum):
    """How much memory a layout must leave to a desktop and other programs."""

    USUAL = auto()
    """As much again as the context takes: up to 1 GiB of each GPU, and up to a quarter of RAM."""
    NONE = auto()


class Placer:
    """Each public method is one way to place the model. It gives None if the model does not fit that way."""

    def __init__(self, facts: Facts, flags: Flags, weights: Weights) -> None:
        self._layers = facts.model.layers + 1
        self._on_devices = layers_on_devices(flags, self._layers)
        self._parked = (facts.stack.settings.park_ram or 0) * MIB
        self._shares = given_shares(flags)
        self._choices = _choices(facts, flags)
        # The user's own placing is left alone. A worker's experts in this machine's RAM would cost a
        # round trip for each layer.
        is_placed = weights.placed_experts or flags.get("-ncmoe") or self._on_devices < self._layers
        has_workers = any(each.worker for each in facts.accelerators)
        movable = facts.accelerators and not is_placed and not has_workers
        self._expert_counts = [at + 1 for at, size in enumerate(weights.experts) if size] if movable else []
        self._most_experts = max(self._expert_counts, default=0)
        # An integrated GPU beside a card is a choice only for a model that it holds whole.
        best = self._choices[0][:1]
        self._offload_choices = [each for each in self._choices if each[:1] == best or len(each) > 1]

    def without_offload(self, needs: MemoryNeeds, spare: Spare) -> Layout | None:
        """On the fewest GPUs, with no experts moved."""
        layouts = (self._split(needs, devices, 0, spare) for devices in self._choices)
        return next((each for each in layouts if self._if_host_has_room(needs, each, spare)), None)

    def with_experts_in_ram(self, needs: MemoryNeeds, spare: Spare) -> Layout | None:
        layouts = (self._fewest_experts(needs, devices, spare) for devices in self._offload_choices)
        fitting = filter(None, (self._if_host_has_room(needs, each, spare) for each in layouts))
        return min(fitting, key=lambda each: each.n_cpu_moe, default=None)

    def best(self, needs: MemoryNeeds, spare: Spare) -> Layout | None:
        return self.without_offload(needs, spare) or self.with_experts_in_ram(needs, spare)

    def on_same_devices(self, needs: MemoryNeeds, layout: Layout) -> Layout | None:
        """The same devices, and the same experts in RAM, for a larger context."""
        new = self._split(needs, layout.devices, layout.n_cpu_moe, Spare.USUAL, sum(layout.split))
        return self._if_host_has_room(needs, new, Spare.USUAL)

    def on_more_cards(self, needs: MemoryNeeds, layout: Layout) -> Layout | None:
        """For a model that is whole on its cards, where there are further ones."""
        wider = (
            None
            if layout.n_cpu_moe or layout.has_integrated_gpu
            else self.without_offload(needs, Spare.USUAL)
        )
        return wider if wider and not wider.has_integrated_gpu else None

    def with_layers_on_cpu(self, needs: MemoryNeeds, spare: Spare) -> Layout | None:
        """As many layers on the GPUs as fit, with any experts that may move in RAM."""
        devices, counts = self._offload_choices[-1], range(self._on_devices, 0, -1)
        layout = _first(counts, lambda count: self._split(needs, devices, self._most_experts, spare, count))
        return self._if_host_has_room(needs, layout, spare)

    def nearest(self, needs: MemoryNeeds) -> Layout:
        """For a launch that does not fit: the layout whose sums are shown, and that is run if the user insists."""
        devices = self._offload_choices[-1]
        whole = self._split(needs, devices, 0, Spare.NONE)
        if found := whole or self._fewest_experts(needs, devices, Spare.NONE):
            return found
        count = self._on_devices if devices else 0
        layout = self._by_shares(devices, count, self._most_experts)
        if not self._may_choose_split(devices, count):
            return layout
        # Each device is imagined larger by the same factor, until the layers fit.
        sizes = needs.layer_sizes(self._most_experts)[self._layers - count :]
        usable = [each.usable or 0 for each in devices]
        free = [2 * sum(sizes) * each / sum(usable) + max(sizes) for each in usable]
        return replace(layout, split=_evenly_full(sizes, free) or layout.split)

    def _by_shares(self, devices: Devices, count: int, experts: int) -> Layout:
        shares = self._shares or [each.usable or 1 for each in devices]
        return Layout(self._layers, devices, split_by_shares(count, shares, len(devices)), experts)

    def _may_choose_split(self, devices: Devices, count: int) -> bool:
        sizes_known = all(each.usable for each in devices)
        return not self._shares and len(devices) > 1 and count >= len(devices) and sizes_known

    def _fewest_experts(self, needs: MemoryNeeds, devices: Devices, spare: Spare) -> Layout | None:
        return _first(self._expert_counts, lambda count: self._split(needs, devices, count, spare))

    def _split(
        self, needs: MemoryNeeds, devices: Devices, experts: int, spare: Spare, on_devices: int | None = None
    ) -> Layout | None:
        """None if the devices cannot hold it."""
        count = (self._on_devices if on_devices is None else on_devices) if devices else 0
        layout = self._by_shares(devices, count, experts)
        margin, sizes = self._margin(needs, layout, spare), needs.layer_sizes(experts)
        if self._may_choose_split(devices, count):
            all_in_use = replace(layout, split=_one_each(layout.split))
            limits = [free - margin for free in _free_bytes(needs, all_in_use)]
            if not (split := _evenly_full(sizes[self._layers - count :], limits, _filled_first(devices))):
                return None
            layout = replace(layout, split=split)
        used = Counter[int]()
        for place, size in zip(layout.device_of_layer, sizes, strict=True):
            used[place] += size
        for at, free in enumerate(_free_bytes(needs, layout)):
            if used[at] + (margin if used[at] else 0) > free:
                return None
        return layout

    def _margin(self, needs: MemoryNeeds, layout: Layout, spare: Spare) -> int:
        """What each GPU keeps free. Once some experts are in RAM, a few more are a small price for all of it."""
        if 0 < layout.n_cpu_moe < self._most_experts:
            return _SPARE_ON_GPU
        if spare is Spare.NONE:
            return 0
        return min(_SPARE_ON_GPU, needs.context_bytes // max(len(layout.devices), 1))

    def _if_host_has_room(self, needs: MemoryNeeds, layout: Layout | None, spare: Spare) -> Layout | None:
        """The layout, or None if what it leaves in RAM does not fit there."""
        if not layout or (host := needs.memory(layout).host_pool).capacity_bytes is None:
            return layout
        context_is_in_ram = not layout.in_use or any(each.gtt for each in layout.devices)
        for_context = needs.checkpoints + (needs.context_bytes if context_is_in_ram else 0)
        margin = min(host.capacity_bytes // 4, _MOST_SPARE_RAM, for_context, host.needed_bytes)
        needed = host.needed_bytes + self._parked + (margin if spare is Spare.USUAL else 0)
        return layout if needed <= host.capacity_bytes else None


def _first(candidates: Sequence[int], attempt: Callable[[int], T | None]) -> T | None:
    """Bisects for the first attempt that succeeds. All later ones are taken to succeed too."""
    at = bisect_left(candidates, True, key=lambda each: bool(attempt(each)))
    return attempt(candidates[at]) if at < len(candidates) else None


def _choices(facts: Facts, flags: Flags) -> list[Devices]:
    """The sets of devices to try, best first. Workers are in all of them."""
    devices = facts.accelerators
    if devices and (flags.get("-mg") or flags.text("-sm") == "none"):
        main = flags.number("-mg", 0)
        if not 0 <= main < len(devices):
            listed = ", ".join(f"{at} is {each.description}" for at, each in enumerate(devices))
            raise UsageError(f"-mg {flags.text('-mg')} names no device: {listed}.", "Choose one with --gpu.")
        if flags.text("-sm") == "none":
            return [(devices[main],)]
        if facts.may_choose_gpus and len(devices) > 1 and not flags.get("-ts") and not flags.get("-sm"):
            return [(devices[main],), devices]
    if not facts.may_choose_gpus or picks_devices_by_position(flags):
        return [devices]
    workers = tuple(each for each in devices if each.worker)
    cards = tuple(each for each in devices if not each.worker and not each.integrated)
    integrated = [(*workers, each) for each in devices if each.integrated]
    on_cards = [(*workers, *cards[:count]) for count in range(1, len(cards) + 1)]
    return [*on_cards, *integrated] or [devices]


def _one_each(split: tuple[int, ...]) -> tuple[int, ...]:
    """The same number of layers, with at least one on every device."""
    counts = [max(count, 1) for count in split]
    while sum(counts) > sum(split):
        counts[counts.index(max(counts))] -= 1
    return tuple(counts)


def _free_bytes(needs: MemoryNeeds, layout: Layout) -> list[float]:
    """What each device has left for layers."""
    taken: Counter[int] = Counter()
    for _, place, size in needs.beside_layers(layout):
        taken[place] += size
    return [inf if each.usable is None else each.usable - taken[at] for at, each in enumerate(layout.devices)]


def _filled_first(devices: Devices) -> list[int]:
    """Cards beside an integrated GPU, which is slower."""
    local = [(at, each) for at, each in enumerate(devices) if not each.worker]
    has_integrated = any(each.integrated for _, each in local)
    return [at for at, each in local if has_integrated and not each.integrated]


def _evenly_full(
    sizes: Sequence[int], rooms: Sequence[float], filled_first: Sequence[int] = ()
) -> tuple[int, ...] | None:
    """The split that leaves the fullest device least full."""

    def filled(step: int) -> tuple[int, ...] | None:
        limits = [
            room if at in filled_first else room * step / _STEPS_OF_FULLNESS for at, room in enumerate(rooms)
        ]
        return _filled_in_order(sizes, limits, rooms)

    return _first(range(1, _STEPS_OF_FULLNESS + 1), filled)


def _filled_in_order(
    sizes: Sequence[int], limits: Sequence[float], rooms: Sequence[float]
) -> tuple[int, ...] | None:
    """Each device takes a run of layers up to its limit. It takes at least one, for which all its room counts."""
    split, layer = [], 0
    for at, (limit, room) in enumerate(zip(limits, rooms, strict=True)):
        first, used = layer, sizes[layer]
        if used > room:
            return None
        layer += 1
        left_for_others = len(limits) - at - 1
        while layer < len(sizes) - left_for_others and used + sizes[layer] <= limit:
            used += sizes[layer]
            layer += 1
        split.append(layer - first)
    return tuple(split) if layer == len(sizes) else None
