"""The plan of one model: what to start, what it can take, and the reason for each part."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from onebit.config.devices import Rule
from onebit.config.layers import Stack
from onebit.config.schema import Settings
from onebit.config.secrets import hide_secret, hide_secrets
from onebit.models.facts import ModelFacts
from onebit.plan.command import shell_command
from onebit.plan.parking import Parking
from onebit.plan.placement import Placement
from onebit.plan.pools import Accelerator, Memory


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
class EngineInfo:
    path: Path
    name: str | None = None
    family: str | None = None
    pin: str | None = None
    identity: str | None = None
    """Changes whenever the binary or one of its libraries does."""


@dataclass(frozen=True)
class Limits:
    """What the engine can take at once. Sizes are in tokens."""

    slots: int
    ctx_size: int
    """The context of all slots together."""
    ctx_per_slot: int
    """What a request can count on when every slot is busy."""
    longest_context: int
    """What one request may take, prompt and answer together. On a shared pool it is more than a slot's share."""
    kv_unified: bool = False
    """Whether the slots share one pool of context."""
    batch_size: int = 2048
    ubatch_size: int = 512
    default_output: int | None = None
    """The engine's limit on an answer whose request states none."""

    @property
    def shares_a_pool(self) -> bool:
        return self.kv_unified and self.slots > 1


@dataclass(frozen=True)
class Plan:
    kind: str
    """The kind of engine. Only `kinds.registry.kind_of` looks at it."""
    name: str
    aliases: tuple[str, ...]
    argv: tuple[str, ...]
    """Less the address, which the kind adds at each start."""
    env: Mapping[str, str | None]
    """Changes to the inherited environment. None unsets."""
    device: str
    mode: str
    """chat, embedding or reranking."""
    limits: Limits
    memory: Memory
    engine: EngineInfo
    model: ModelFacts = field(compare=False, repr=False)
    stack: Stack = field(compare=False, repr=False)
    """The settings that it was made from, layer by layer."""
    draft: ModelFacts | None = field(default=None, compare=False, repr=False)
    """Set only when the engine drafts with that file."""
    projector: ModelFacts | None = field(default=None, compare=False, repr=False)
    accelerators: tuple[Accelerator, ...] = ()
    """Workers, then local GPUs. Empty on the CPU."""
    placement: Placement | None = None
    """None for an engine that places the model by rules of its own."""
    ram_total: int | None = None
    kv_types: tuple[str, str] = ("f16", "f16")
    speculation: str | None = None
    repeatable: bool = True
    """False where identical requests may get different answers."""
    long_prompt_rule: Rule | None = None
    """The rule, if any, by which the engine must read a long prompt rightly before it serves."""
    parking: Parking = field(default_factory=Parking)
    kept_cache_dir: Path | None = None
    reasons: tuple[Reason, ...] = ()
    warnings: tuple[Notice, ...] = ()
    gathered_at: float = field(default=0.0, compare=False)
    """When its facts were gathered, on the monotonic clock."""

    @property
    def settings(self) -> Settings:
        return self.stack.settings

    @property
    def profile(self) -> str | None:
        return self.stack.profile

    @property
    def shown_env(self) -> dict[str, str | None]:
        return {name: hide_secret(name, value) for name, value in self.env.items()}

    @property
    def shown_argv(self) -> list[str]:
        return hide_secrets(self.argv)

    @property
    def shown_reasons(self) -> list[Reason]:
        return [replace(each, value=hide_secret(each.target, each.value)) for each in self.reasons]

    @property
    def command(self) -> str:
        return shell_command(self.shown_argv, self.shown_env)

    def to_json(self) -> dict[str, Any]:
        limits, engine = self.limits, self.engine
        return {
            "name": self.name,
            "aliases": self.aliases,
            "argv": self.shown_argv,
            "device": self.device,
            "mode": self.mode,
            "slots": limits.slots,
            "ctx_size": limits.ctx_size,
            "ctx_per_slot": limits.ctx_per_slot,
            "longest_context": limits.longest_context,
            "kv_unified": limits.kv_unified,
            "batch_size": limits.batch_size,
            "ubatch_size": limits.ubatch_size,
            "speculation": self.speculation,
            "repeatable": self.repeatable,
            "env": self.shown_env,
            "gpu": ", ".join(each.description for each in self.accelerators) or None,
            "model": {
                "path": str(self.model.path),
                "files": [str(file) for file in self.model.files],
                "architecture": self.model.architecture,
            },
            "draft": str(self.draft.path) if self.draft else None,
            "mmproj": str(self.projector.path) if self.projector else None,
            "engine": {
                "name": engine.name,
                "path": str(engine.path),
                "kind": self.kind,
                "family": engine.family,
                "pin": engine.pin,
            },
            "placement": self.placement.to_json() if self.placement else None,
            "memory": self.memory.to_json(),
            "reasons": [asdict(reason) for reason in self.shown_reasons],
            "warnings": [asdict(notice) for notice in self.warnings],
        }
