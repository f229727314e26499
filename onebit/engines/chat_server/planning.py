"""The parts of a plan that do not depend on which chat server runs: sizes, memory and the environment."""

import os
import shlex
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from onebit.builds import probe
from onebit.builds.store import EngineRecord
from onebit.config import secrets
from onebit.config.devices import device_profile
from onebit.config.layers import DEFAULT, ONEBIT, Origin, Source, Stack
from onebit.config.schema import OPTIONS, Settings, option_name
from onebit.config.values import MIB
from onebit.errors import EngineError, RefusedError, UsageError
from onebit.host.machine import Machine, read_machine
from onebit.models.facts import ModelFacts
from onebit.plan import compute, gpu_choice, gpus, kv_cache
from onebit.plan.environment import EnvironmentChanges
from onebit.plan.pools import Accelerator, Demand, Memory, fill_pools
from onebit.plan.purposes import LEAST_CONTEXT
from onebit.plan.values import EngineInfo, Limits, Notice, Reason

_USUAL_CONTEXT = 32768
_CHANGES_THE_RESULT = ("draft", "spec", "mmproj", "rpc", "family", "embedding", "reranking")
_TUNES = """flash_attn gpu_layers batch_size ubatch_size max_pause threads cache_ram park_ram cache_type draft_max
keep_cache"""


@dataclass
class PlanBuilder:
    """Collects the GPU, the variables, the reasons and the warnings of one plan."""

    stack: Stack
    record: EngineRecord
    model: ModelFacts
    draft: ModelFacts | None = None
    gpu: Accelerator | None = None
    machine: Machine = field(default_factory=read_machine)
    reasons: list[Reason] = field(default_factory=list)
    env: EnvironmentChanges = field(default_factory=lambda: EnvironmentChanges(os.environ))
    notices: list[Notice] = field(default_factory=list)

    @property
    def settings(self) -> Settings:
        return self.stack.settings

    def source(self, *names: str) -> Source:
        """The layer that gave one of these settings."""
        return next((self.stack.source(name) for name in names if name in self.stack.given), ONEBIT)

    def warn(self, notice_id: str, message: str, hint: str) -> None:
        self.notices.append(Notice(notice_id, message, hint))

    def check_binary(self, strict: bool) -> bool:
        """Whether the program is there. If not, that is an error when strict, and otherwise a warning."""
        if os.access(self.record.binary, os.X_OK):
            return True
        name = self.record.name
        message = f"The program of engine {name} is gone: {self.record.binary}."
        hint = f"Run `onebit engine remove {shlex.quote(name)}`, and add it again."
        if strict:
            raise EngineError(message, hint)
        self.warn("engine-not-built", message, hint)
        return False

    def check_settings(self, understood: tuple[str, ...]) -> None:
        """Refuses a setting without which the answers would differ, and warns of one that only tunes."""
        for key in (*_CHANGES_THE_RESULT, *_TUNES.split()):
            value, source = self.stack.given.get(key, (None, DEFAULT))
            if key in understood or value in (None, (), "none", "auto") or value is False:
                continue
            name = option_name(key) if OPTIONS[key].scope == "model" else key
            message = f"Engine {self.record.name} has nothing that stands for {name}, which {source} sets."
            hint = "Leave it out, or give the server's own flag after `--`."
            if key in _CHANGES_THE_RESULT and source.origin is not Origin.CONFIG:
                raise UsageError(message, hint)
            self.warn("setting-not-used", message, hint)

    def passed_through(self) -> Iterator[tuple[Source, tuple[str, ...]]]:
        """The source and the `args` of each layer. Those of config.yaml are meant for llama-server."""
        for layer in self.stack.layers:
            if layer.values.get("args") and layer.source.origin is not Origin.CONFIG:
                yield layer.source, layer.values["args"]

    def choose_gpu(self, device: str) -> list[Accelerator]:
        """Sets `gpu`, and gives all that there are."""
        found, wanted = gpus.gpus_from_sysfs(device_profile(device), self.machine), self.settings.gpu
        if wanted and (wanted.lower() == "all" or "," in wanted):
            raise UsageError(
                f"onebit plans engine {self.record.name} for one GPU.",
                "Name one with --gpu. To use more, give the server's own flags after `--`, and --no-memory-check.",
            )
        if found:
            self.gpu = gpu_choice.pick(found, wanted) if wanted else found[0]
        return found

    def _memory(self, slots: int, per_slot: int, kv_type: str, rollback_steps: int) -> Memory:
        if self.settings.memory_size is not None:
            parts = {"stated": self.settings.memory_size * MIB}
        else:
            context = kv_cache.ContextParams(
                slots, slots * per_slot, type_k=kv_type, type_v=kv_type, rollback_steps=rollback_steps
            )
            files = [each for each in (self.model, self.draft) if each]
            layers = [
                kv_cache.layer_cache(each, at).memory(context) for each in files for at in range(each.layers)
            ]
            buffers = compute.compute_buffers(self.model, context).on_device(has_output=True)
            parts = {
                "weights": self.model.size,
                "kv": sum(each.kv for each in layers),
                "state": sum(each.state for each in layers),
                "compute": buffers if self.model.layers else 0,
                "draft": self.draft.size if self.draft else 0,
            }
        parts = dict.fromkeys(("weights", "kv", "state", "compute", "draft", "projector"), 0) | parts
        total = sum(parts.values())
        demand = Demand(0, ((self.gpu, total),)) if self.gpu else Demand(total)
        pools = fill_pools([demand], self.machine.ram_total)
        return Memory(parts, prompt_cache=0, checkpoints=0, paged=0, demand=demand, pools=pools)

    def size(self, slots: int, kv_type: str, rollback_steps: int = 0) -> tuple[Limits, Memory]:
        """Each slot owns its context. Unless that is given, it is halved from 32k until it fits."""
        settings, training = self.settings, self.model.training_context
        if settings.ctx_per_slot or settings.ctx_size:
            choices = [settings.ctx_per_slot or (settings.ctx_size or 0) // slots]
        elif settings.ctx_size == 0:
            choices = [training or _USUAL_CONTEXT]
        else:
            choices = [min(training or _USUAL_CONTEXT, _USUAL_CONTEXT)]
            while choices[-1] // 2 >= LEAST_CONTEXT:
                choices.append(choices[-1] // 2)
        if not choices[0]:
            raise UsageError(
                f"A context of {settings.ctx_size} is too small for {slots} slots.", "Ask for more."
            )
        for per_slot in choices:
            if (memory := self._memory(slots, per_slot, kv_type, rollback_steps)).fits:
                break
        else:
            message = f"It does not fit: {memory.overfull_pools}."
            if settings.memory_check:
                hint = "Lower the context or --parallel, or state what it takes with --memory-size."
                raise RefusedError(message, hint)
            self.warn("memory", message, "It is started anyway, as asked.")
        limits = Limits(slots, ctx_size=slots * per_slot, ctx_per_slot=per_slot, longest_context=per_slot)
        return limits, memory

    def plan_fields(self, name: str) -> Mapping[str, Any]:
        """Gives the fields of a Plan that every chat server fills in alike. The user's variables win."""
        if secrets.VARIABLE in os.environ:
            self.env.set(secrets.VARIABLE, None, ONEBIT, "onebit checks keys itself.")
        gfx = self.gpu.gpu.gfx if self.gpu and self.gpu.gpu else None
        self.env.drop_harmful(device_profile("hip").rules, self.stack, gfx)
        for layer in self.stack.layers:
            for variable, value in layer.env.items():
                self.env.set(variable, value, layer.source, "As asked.")
        aliases = tuple(dict.fromkeys(self.settings.alias or (name,)))
        # The estimate does not know the server's own caches, so outgrowing it is no sign of a leak.
        guessed = self.settings.leak_margin is None and self.settings.memory_size is None
        return {
            "kind": self.record.kind,
            "name": aliases[0],
            "aliases": aliases,
            "file_names": (name,),
            "env": self.env.changes,
            "engine": EngineInfo(
                self.record.binary, self.record.name, identity=probe.identity(self.record.binary)
            ),
            "model": self.model,
            "draft": self.draft,
            "stack": self.stack.over(ONEBIT, leak_margin=0) if guessed else self.stack,
            "accelerators": (self.gpu,) if self.gpu else (),
            "ram_total": self.machine.ram_total,
            "reasons": (*self.reasons, *self.env.entries.values()),
            "warnings": (*self.notices, *self.env.notices),
            "gathered_at": time.monotonic(),
        }
