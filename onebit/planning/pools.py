"""Memory by pool. On an integrated GPU, what does not fit the carve-out goes to GTT, which is host RAM."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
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


@dataclass(frozen=True)
class Pool:
    name: str
    needed_bytes: int
    capacity_bytes: int | None
    """Total memory less a reserve, never what is free now, so that a plan is repeatable."""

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


@dataclass(frozen=True)
class Memory:
    parts: Mapping[str, int]
    """weights, kv, state, compute, draft and projector."""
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
    def sums(self) -> str:
        parts = {**self.parts, "prompt cache": self.prompt_cache, "checkpoints": self.checkpoints}
        return " + ".join(
            f"{name.replace('kv', 'KV')} {show_bytes(size)}" for name, size in parts.items() if size
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "total_bytes": self.total_bytes,
            **{f"{name}_bytes": size for name, size in self.parts.items()},
            "prompt_cache_bytes": self.prompt_cache,
            "checkpoint_bytes": self.checkpoints,
            "paged_bytes": self.paged,
            "fits": self.fits,
            "pools": [asdict(pool) for pool in self.pools],
        }


def host_capacity(ram_total: int | None) -> int | None:
    """A sixteenth is left to the system: at least 1 GiB and at most 4."""
    return None if ram_total is None else max(ram_total - min(max(ram_total // 16, GIB), 4 * GIB), 0)


def pool_name(device: Accelerator, among: Sequence[Accelerator]) -> str:
    if device.worker:
        return f"worker {device.worker}" + (
            f" {device.id}" if sum(d.worker == device.worker for d in among) > 1 else ""
        )
    several = sum(not each.worker for each in among) > 1
    return f"VRAM {device.gpu.card if device.gpu else device.id}" if several else "VRAM"


def fill_pools(demands: Sequence[Demand], ram_total: int | None) -> tuple[Pool, ...]:
    """The pools with all these launches resident. One GPU is one pool, whichever back end reaches it."""
    host = sum(demand.host for demand in demands)
    by_device: dict[object, tuple[Accelerator, int]] = {}
    for device, size in (each for demand in demands for each in demand.devices):
        key = device.gpu.card if device.gpu else (device.worker, device.id)
        by_device[key] = (device, size + (by_device[key][1] if key in by_device else 0))

    pools, devices = [], [device for device, _ in by_device.values()]
    for device, size in by_device.values():
        name = pool_name(device, devices)
        if device.vram is None or device.gtt is None:
            usable = None if device.vram is None else device.vram - min(_VRAM_RESERVE, device.vram // 8)
            pools.append(Pool(name, size, usable))
        else:
            carve_out = max(device.vram - _VRAM_RESERVE, 0)
            spilled = max(size - carve_out, 0)
            pools += [
                Pool(name, size - spilled, carve_out),
                Pool(name.replace("VRAM", "GTT"), spilled, device.gtt),
            ]
            host += spilled
    return (*pools, Pool(HOST, host, host_capacity(ram_total)))
