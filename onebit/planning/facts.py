"""What the planner is told, and the plan that it answers with."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from onebit.config.devices import DeviceProfile
from onebit.config.layers import Stack
from onebit.host.machine import Gpu, Machine
from onebit.models.facts import ModelFacts
from onebit.planning.pools import Accelerator, Memory
from onebit.planning.vocabulary import Vocabulary

_SECRET = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD)$")


@dataclass(frozen=True)
class Notice:
    id: str
    message: str
    hint: str = ""


@dataclass(frozen=True)
class Reason:
    target: str
    value: str | None
    source: str
    why: str


@dataclass(frozen=True)
class EngineFacts:
    path: Path
    name: str | None = None
    family: str | None = None
    pin: str | None = None
    vocabulary: Vocabulary | None = field(default=None, compare=False)
    """None for an engine that is not built yet."""
    identity: str | None = None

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
    """In the order of `--device`: workers, then local GPUs. Empty on the CPU."""
    draft: ModelFacts | None = None
    projector: ModelFacts | None = None
    inherited: Mapping[str, str] = field(default_factory=dict)
    libhsa: Path | None = None
    kept_cache_dir: Path | None = None
    notices: tuple[Notice, ...] = ()
    gathered_at: float = 0.0
    """On the monotonic clock."""

    @property
    def gpu(self) -> Gpu | None:
        return next((each.gpu for each in self.accelerators if each.gpu), None)


@dataclass(frozen=True)
class Plan:
    name: str
    aliases: tuple[str, ...]
    argv: tuple[str, ...]
    env: Mapping[str, str | None]
    device: str
    mode: str
    slots: int
    ctx_size: int
    ctx_per_slot: int
    kv_unified: bool
    batch_size: int
    ubatch_size: int
    kv_types: tuple[str, str]
    speculation: str | None
    repeatable: bool
    default_output: int | None
    memory: Memory
    reasons: tuple[Reason, ...]
    warnings: tuple[Notice, ...]
    facts: Facts = field(compare=False, repr=False)

    @property
    def shown_env(self) -> dict[str, str | None]:
        return {name: hide_secret(name, value) for name, value in self.env.items()}

    @property
    def command(self) -> str:
        return shell_command(self.argv, self.shown_env)

    def to_json(self) -> dict[str, Any]:
        facts, engine = self.facts, self.facts.engine
        plain = (
            "name",
            "aliases",
            "argv",
            "device",
            "mode",
            "slots",
            "ctx_size",
            "ctx_per_slot",
            "kv_unified",
        )
        return {
            **{
                key: getattr(self, key)
                for key in (*plain, "batch_size", "ubatch_size", "speculation", "repeatable")
            },
            "env": self.shown_env,
            "gpu": ", ".join(each.description for each in facts.accelerators) or None,
            "model": {
                "path": str(facts.model.path),
                "files": [str(file) for file in facts.model.files],
                "architecture": facts.model.architecture,
            },
            "draft": str(facts.draft.path) if facts.draft and "--spec-type" in self.argv else None,
            "mmproj": str(facts.projector.path) if facts.projector else None,
            "engine": {
                "name": engine.name,
                "path": str(engine.path),
                "family": engine.family,
                "pin": engine.pin,
            },
            "memory": self.memory.to_json(),
            "reasons": [asdict(reason) for reason in self.reasons],
            "warnings": [asdict(notice) for notice in self.warnings],
        }


def hide_secret(name: str, value: str | None) -> str | None:
    return "***" if value and _SECRET.search(name) else value


def shell_command(argv: tuple[str, ...], env: Mapping[str, str | None]) -> str:
    """A line to paste into a shell."""
    unset = [word for name, value in env.items() if value is None for word in ("-u", name)]
    assigned = [f"{name}={value}" for name, value in env.items() if value is not None]
    return shlex.join([*(["env"] if env else []), *unset, *assigned, *argv])
