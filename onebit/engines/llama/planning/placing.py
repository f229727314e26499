"""Choosing a layout for a context: one GPU, then several, then the fewest expert layers in RAM."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto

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
from onebit.engines.llama.planning.memory import Needs
from onebit.engines.llama.planning.weights import OVERRIDES, Weights
from onebit.errors import UsageError
from onebit.plan.pools import Accelerator

_SPARE_ON_GPU = GIB
_MOST_SPARE_RAM = 12 * GIB
_STEPS_OF_FULLNESS = 1 << 15

Devices = tuple[Accelerator, ...]


class Spare(Enum):
    """How much memory a layout must leave to a desktop and other programs."""

    USUAL = auto()
    """As much again as the context takes: up to 1 GiB of each GPU, and up to a quarter of RAM."""
    NONE = auto()


def engine_fits(flags: Flags) -> bool:
    """Whether the user has left the placing to the engine's own fit, which gives up if anything is placed."""
    if flags.text("-fit") == "off" or flags.text("-ngl", "auto") not in ("auto", "-1"):
        return False
    asked = flags.text("-ngl") == "auto" or any(flags.get(key) for key in ("-fit", "-fitc", "-fitt"))
    return asked and not given_shares(flags) and not any(flags.get(key) for key in OVERRIDES)


class Placer:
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
        self._expert_counts = [at + 1 for at, size in enumerate(weights.experts) if size and movable]

    def whole(self, needs: Needs, spare: Spare) -> Layout | None:
        """On the fewest GPUs, with no experts moved."""
        fitting = (self._fitted(needs, devices, 0, spare) for devices in self._choices)
        return next(filter(None, fitting), None)

    def with_experts_in_ram(self, needs: Needs, spare: Spare) -> Layout | None:
        found = [self._fewest_experts(needs, devices, spare) for devices in self._for_experts()]
        fitting = [each for each in found if each and self._host_has_room(needs, each, spare)]
        return min(fitting, key=lambda each: each.experts_in_ram, default=None)

    def best(self, needs: Needs, spare: Spare) -> Layout | None:
        return self.whole(needs, spare) or self.with_experts_in_ram(needs, spare)

    def again(self, needs: Needs, layout: Layout) -> Layout | None:
        """The same devices and experts, for a larger context."""
        return self._fitted(needs, layout.devices, layout.experts_in_ram, Spare.USUAL, sum(layout.split))

    def with_layers_on_cpu(self, needs: Needs, spare: Spare) -> Layout | None:
        """As many layers on the GPUs as fit, with any experts that may move in RAM."""
        devices, experts = self._for_experts()[-1], max(self._expert_counts, default=0)
        counts = range(self._on_devices, 0, -1)
        at = bisect_left(counts, True, key=lambda n: bool(self._split(needs, devices, experts, spare, n)))
        return self._fitted(needs, devices, experts, spare, counts[at]) if at < len(counts) else None

    def nearest(self, needs: Needs) -> Layout:
        """For a launch that does not fit: the layout whose sums are shown, and that is run if the user insists."""
        devices = self._for_experts()[-1]
        whole = self._split(needs, devices, 0, Spare.NONE)
        if found := whole or self._fewest_experts(needs, devices, Spare.NONE):
            return found
        experts, count = max(self._expert_counts, default=0), self._on_devices if devices else 0
        layout = self._by_shares(devices, count, experts)
        if not self._may_choose_split(devices, count):
            return layout
        # Each device is imagined larger by the same factor, until the layers fit.
        sizes, usable = (
            needs.layer_sizes(experts)[self._layers - count :],
            [each.usable or 0 for each in devices],
        )
        rooms = [2 * sum(sizes) * each / sum(usable) + max(sizes) for each in usable]
        return replace(layout, split=_evenly_full(sizes, rooms) or layout.split)

    def _by_shares(self, devices: Devices, count: int, experts: int) -> Layout:
        shares = self._shares or [each.usable or 1 for each in devices]
        return Layout(self._layers, devices, split_by_shares(count, shares, len(devices)), experts)

    def _may_choose_split(self, devices: Devices, count: int) -> bool:
        return not self._shares and 1 < len(devices) <= count and all(each.usable for each in devices)

    def _for_experts(self) -> list[Devices]:
        """An integrated GPU beside a card is a choice only for a model that it holds whole."""
        return [each for each in self._choices if each[:1] == self._choices[0][:1] or len(each) > 1]

    def _fewest_experts(self, needs: Needs, devices: Devices, spare: Spare) -> Layout | None:
        counts = self._expert_counts
        at = bisect_left(counts, True, key=lambda count: bool(self._split(needs, devices, count, spare)))
        return self._split(needs, devices, counts[at], spare) if at < len(counts) else None

    def _fitted(
        self, needs: Needs, devices: Devices, experts: int, spare: Spare, on_devices: int | None = None
    ) -> Layout | None:
        layout = self._split(needs, devices, experts, spare, on_devices)
        return layout if layout and self._host_has_room(needs, layout, spare) else None

    def _split(
        self, needs: Needs, devices: Devices, experts: int, spare: Spare, on_devices: int | None = None
    ) -> Layout | None:
        """None if the devices cannot hold it."""
        count = (self._on_devices if on_devices is None else on_devices) if devices else 0
        layout = self._by_shares(devices, count, experts)
        margin = self._margin(needs, layout, spare)
        if self._may_choose_split(devices, count):
            sizes = needs.layer_sizes(experts)[self._layers - count :]
            rooms = [room - margin for room in _rooms(needs, replace(layout, split=_one_each(layout.split)))]
            if not (split := _evenly_full(sizes, rooms, _filled_first(devices))):
                return None
            layout = replace(layout, split=split)
        sizes, used = needs.layer_sizes(experts), Counter[int]()
        for place, size in zip(layout.places, sizes, strict=True):
            used[place] += size
        fits = all(
            used[at] + margin * bool(used[at]) <= room for at, room in enumerate(_rooms(needs, layout))
        )
        return layout if fits else None

    def _margin(self, needs: Needs, layout: Layout, spare: Spare) -> int:
        """Once experts move, a little more of them is a small price for the whole margin."""
        if 0 < layout.experts_in_ram < max(self._expert_counts, default=0):
            return _SPARE_ON_GPU
        if spare is Spare.NONE:
            return 0
        return min(_SPARE_ON_GPU, needs.context_bytes // max(len(layout.devices), 1))

    def _host_has_room(self, needs: Needs, layout: Layout, spare: Spare) -> bool:
        host = needs.memory(layout).pools[-1]
        if host.capacity_bytes is None:
            return True
        context_is_in_ram = not layout.in_use or any(each.gtt for each in layout.devices)
        for_context = needs.checkpoints + (needs.context_bytes if context_is_in_ram else 0)
        margin = min(host.capacity_bytes // 4, _MOST_SPARE_RAM, for_context, host.needed_bytes)
        return (
            host.needed_bytes + self._parked + (margin if spare is Spare.USUAL else 0) <= host.capacity_bytes
        )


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
    return [(*workers, *cards[:count]) for count in range(1, len(cards) + 1)] + integrated or [devices]


def _one_each(split: tuple[int, ...]) -> tuple[int, ...]:
    """The same number of layers, with at least one on every device."""
    counts = [max(count, 1) for count in split]
    while sum(counts) > sum(split):
        counts[counts.index(max(counts))] -= 1
    return tuple(counts)


def _rooms(needs: Needs, layout: Layout) -> list[float]:
    """What each device has left for layers."""
    taken: Counter[int] = Counter()
    for _, place, size in needs.beside_layers(layout):
        taken[place] += size
    return [
        float("inf") if each.usable is None else each.usable - taken[at]
        for at, each in enumerate(layout.devices)
    ]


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

    steps = range(1, _STEPS_OF_FULLNESS + 1)
    at = bisect_left(steps, True, key=lambda step: bool(filled(step)))
    return filled(steps[at]) if at < len(steps) else None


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
