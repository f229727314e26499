"""The plan of one model: what to start, what it can take, and the reason for each part."""

import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from onebit.config.devices import Rule
from onebit.config.layers import Source, Stack
from onebit.config.schema import Settings
from onebit.config.secrets import hide_secret, hide_secrets
from onebit.models.facts import ModelFacts
from onebit.models.modelfile import Modelfile
from onebit.plan.placement import Placement
from onebit.plan.pools import Accelerator, Memory
from onebit.plan.purposes import chat_purpose


def public_names(file_name: str) -> tuple[str, ...]:
    """Gives the name for answers and metrics, then any other to which the model answers.

    Bytes that are not UTF-8 are spelled out, as in `caf\\xe9`. An engine would cut its name at a comma, so
    `a,b` is served as `a_b`, and answers to both.
    """
    text = os.fsencode(file_name).decode(errors="backslashreplace")
    return tuple(dict.fromkeys((text.replace(",", "_"), text)))


@dataclass(frozen=True)
class Parking:
    possible: bool = False
    """Whether the engine can save and restore a slot."""
    memory_bytes: int = 0
    """Host memory for parked conversations. The plan's sums count it."""
    folder: Path | None = None
    """The folder for slot files that the command names. None when the launch adds a private one."""
    engine_keeps_prompts: bool = False
    """Whether the engine has a prompt cache of its own, from which it fills any slot for any key."""
    token_bytes: int = 0
    fixed_bytes: int = 0
    """The recurrent state and the attention windows, which are as large whatever the length."""
    checkpoint_bytes: int = 0
    """The most that a slot's checkpoints add."""
    checkpoint_before_end: int = 516
    """A checkpoint is made this many tokens before a prompt's end."""

    @property
    def rewinds(self) -> bool:
        """Whether the model can go back to any token. Hybrid and sliding-window models cannot."""
        return not self.fixed_bytes


@dataclass(frozen=True)
class Notice:
    id: str
    message: str
    hint: str = ""


@dataclass(frozen=True)
class Reason:
    target: str
    value: str | None
    source: Source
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
    least_batch_size: int | None = None
    """How far onebit may lower the batch, to shorten the pauses of streams. None where it may not."""

    @property
    def shares_a_pool(self) -> bool:
        return self.kv_unified and self.slots > 1


@dataclass(frozen=True)
class Plan:
    kind: str
    """The kind of engine. Only `engines.registry.kind_of` looks at it."""
    name: str
    aliases: tuple[str, ...]
    argv: tuple[str, ...]
    """Less the address, which the kind adds at each start."""
    env: Mapping[str, str | None]
    """Changes to the inherited environment. None unsets."""
    device: str
    mode: str
    """chat, embedding, reranking, transcription or speech."""
    limits: Limits
    memory: Memory
    engine: EngineInfo
    model: ModelFacts = field(compare=False, repr=False)
    stack: Stack = field(compare=False, repr=False)
    """The settings that it was made from, layer by layer."""
    draft: ModelFacts | None = field(default=None, compare=False, repr=False)
    """Set only when the engine drafts with that file."""
    projector: ModelFacts | None = field(default=None, compare=False, repr=False)
    chat_template: str | None = field(default=None, compare=False, repr=False)
    """The text of the one that the engine will load. None for an engine that hides it."""
    modelfile: Modelfile | None = field(default=None, compare=False, repr=False)
    """What requests start from. Its options are only those that apply."""
    accelerators: tuple[Accelerator, ...] = ()
    """Workers, then local GPUs. Empty on the CPU."""
    placement: Placement | None = None
    """None for an engine that places the model by rules of its own."""
    ram_total: int | None = None
    speculation: str | None = None
    repeatable: bool = True
    """False where identical requests may get different answers."""
    long_prompt_rule: Rule | None = None
    """The rule, if any, by which the engine must read a long prompt rightly before it serves."""
    parking: Parking = field(default_factory=Parking)
    kept_cache_dir: Path | None = None
    file_names: tuple[str, ...] = ()
    """What it would be called without a profile or an alias, and its short names."""
    own_choices: frozenset[str] = frozenset()
    """The settings that onebit chose, and may lower so that models fit together."""
    more_context: str = ""
    """How to get a longer context, where asking for it is not the way."""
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
    def purpose(self) -> str:
        return chat_purpose(self.settings, self.model) if self.mode == "chat" else self.mode

    @property
    def supports_tools(self) -> bool:
        """Read from the template's text, as Ollama does."""
        return self.mode == "chat" and (self.chat_template is None or "tools" in self.chat_template)

    @property
    def writes_text(self) -> bool:
        return self.mode == "chat" or (self.model.role == "chat" and self.mode in ("embedding", "reranking"))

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
        """A line to paste into a shell."""
        env = self.shown_env
        unset = [word for name, value in env.items() if value is None for word in ("-u", name)]
        assigned = [f"{name}={value}" for name, value in env.items() if value is not None]
        return shlex.join([*(["env"] if env else []), *unset, *assigned, *self.shown_argv])

    def to_json(self) -> dict[str, Any]:
        limits, engine = self.limits, self.engine
        return {
            "name": self.name,
            "aliases": self.aliases,
            "file_names": self.file_names,
            "argv": self.shown_argv,
            "device": self.device,
            "mode": self.mode,
            "purpose": self.purpose,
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
            "reasons": [asdict(reason) | {"source": str(reason.source)} for reason in self.shown_reasons],
            "warnings": [asdict(notice) for notice in self.warnings],
        }


Planner = Callable[[Stack], Plan]
