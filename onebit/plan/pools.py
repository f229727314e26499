"""Memory by pool, and which models fit together. On an integrated GPU, what exceeds the carve-out goes to GTT."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onebit.config.values import GIB, MIB, show_bytes
from onebit.host.machine import Gpu

HOST = "host"
_VRAM_RESERVE = 512 * MIB


@dataclass(frozen=True)
class Accelerator:
    id: str
    """The engine's name for it, such as Vulkan0 or RPC1."""
    description: str
    vram: int | None
    gtt: int | None = None
    """Set on an integrated GPU: the host RAM that it may take as well."""
    gpu: Gpu | None = None
    worker: str | None = None

    @property
    def capacity(self) -> int | None:
        return None if self.vram is None else self.vram + (self.gtt or 0)

    @property
    def integrated(self) -> bool:
        return self.gtt is not None

    @property
    def usable_vram(self) -> int | None:
        """Less a reserve for the driver and the display."""
        if self.vram is None:
            return None
        return max(self.vram - (_VRAM_RESERVE if self.gtt else min(_VRAM_RESERVE, self.vram // 8)), 0)

    @property
    def usable(self) -> int | None:
        return None if self.usable_vram is None else self.usable_vram + (self.gtt or 0)

    @property
    def identity(self) -> str:
        """The same for one GPU, whichever back end reaches it."""
        return self.gpu.card if self.gpu else f"{self.worker or ''} {self.id}"

    @property
    def address(self) -> str:
        """What `--gpu` takes to mean this GPU and no other."""
        return (self.gpu and self.gpu.pci) or self.id


@dataclass(frozen=True)
class Pool:
    name: str
    needed_bytes: int
    capacity_bytes: int | None
    """Total memory less a reserve, never what is free now, so that a plan is repeatable."""
    device: str | None = None
    """The identity of the accelerator that has it. None for the host's RAM."""

    @property
    def fits(self) -> bool:
        return self.capacity_bytes is None or self.needed_bytes <= self.capacity_bytes

    def __str__(self) -> str:
        capacity = "an unknown amount" if self.capacity_bytes is None else show_bytes(self.capacity_bytes)
        return f"{self.name} {show_bytes(self.needed_bytes)} of {capacity}"


@dataclass(frozen=True)
class Demand:
    """What one launch takes, before an integrated GPU's share is split between carve-out and GTT."""

    host: int
    devices: tuple[tuple[Accelerator, int], ...] = ()

    @property
    def total(self) -> int:
        return self.host + sum(size for _, size in self.devices)


def summed(demands: Iterable[Demand], less: Demand | None = None) -> Demand:
    """A GPU is one pool whatever back end reaches it."""
    host, devices, sizes = 0, dict[str, Accelerator](), Counter[str]()
    for demand, sign in [*((each, 1) for each in demands), (less or Demand(0), -1)]:
        host += sign * demand.host
        for device, size in demand.devices:
            devices[device.identity] = device
            sizes[device.identity] += sign * size
    return Demand(host, tuple((device, sizes[identity]) for identity, device in devices.items()))


@dataclass(frozen=True)
class Memory:
    parts: Mapping[str, int]
    """weights, kv, state, compute, draft, projector, and the overhead of the process and its driver."""
    prompt_cache: int
    checkpoints: int
    paged: int
    """Lookup tables that are read from disk as needed, and so count in no pool."""
    demand: Demand
    pools: tuple[Pool, ...]

    @property
    def total_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return all(pool.fits for pool in self.pools)

    @property
    def host_pool(self) -> Pool:
        return self.pools[-1]

    @property
    def overfull_pools(self) -> str:
        return "; ".join(str(pool) for pool in self.pools if not pool.fits)

    @property
    def sums(self) -> str:
        parts = {**self.parts, "prompt cache": self.prompt_cache, "checkpoints": self.checkpoints}
        return " + ".join(
            f"{name.replace('kv', 'KV').replace('_', ' ')} {show_bytes(size)}"
            for name, size in parts.items()
            if size
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "total_bytes": self.total_bytes,
            **{f"{name}_bytes": size for name, size in self.parts.items()},
            "prompt_cache_bytes": self.prompt_cache,
            "checkpoint_bytes": self.checkpoints,
            "paged_bytes": self.paged,
            "fits": self.fits,
            "pools": [
                {"name": pool.name, "needed_bytes": pool.needed_bytes, "capacity_bytes": pool.capacity_bytes}
                for pool in self.pools
            ],
        }


def _host_capacity(ram_total: int | None) -> int | None:
    """A sixteenth is left to the system: at least 1 GiB and at most 4."""
    return None if ram_total is None else max(ram_total - min(max(ram_total // 16, GIB), 4 * GIB), 0)


def _pool_name(kind: str, device: Accelerator, among: Collection[Accelerator]) -> str:
    """`kind` is VRAM or GTT. The device is named only where its worker, or this machine, has several."""
    several = sum(each.worker == device.worker for each in among) > 1
    if device.worker:
        return f"worker {device.worker} {device.id}" if several else f"worker {device.worker}"
    return f"{kind} {device.gpu.card if device.gpu else device.id}" if several else kind


def fill_pools(demands: Sequence[Demand], ram_total: int | None) -> tuple[Pool, ...]:
    """The pools with all these launches loaded, the host's last."""
    total, pools = summed(demands), []
    host, devices = total.host, [device for device, _ in total.devices]
    for device, size in total.devices:
        name, identity, vram = _pool_name("VRAM", device, devices), device.identity, device.usable_vram
        if vram is None or not device.gtt:
            pools.append(Pool(name, size, vram, identity))
            continue
        spilled = max(size - vram, 0)
        pools.append(Pool(name, size - spilled, vram, identity))
        pools.append(Pool(_pool_name("GTT", device, devices), spilled, device.gtt, identity))
        host += spilled
    return (*pools, Pool(HOST, host, _host_capacity(ram_total)))


def fit_together(demands: Sequence[Demand], ram_total: int | None, budget: int | None) -> bool:
    if budget is not None and sum(demand.total for demand in demands) > budget:
        return False
    # A worker serves one engine at a time, however much memory it has.
    workers = [each for d in demands for each in {device.worker for device, _ in d.devices if device.worker}]
    if len(workers) != len(set(workers)):
        return False
    return len(demands) < 2 or all(pool.fits for pool in fill_pools(demands, ram_total))
