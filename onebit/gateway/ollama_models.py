"""Describing the served models as Ollama does, from their plans alone, so that asking starts no engine."""

import hashlib
import re
import time
from collections.abc import Iterator
from typing import Any

from onebit.gateway.apis.ollama.answers import timestamp
from onebit.gateway.model_cards import input_modalities
from onebit.gateway.model_names import LATEST, offered, preset_named
from onebit.gateway.status import STARTED
from onebit.models.facts import ModelFacts
from onebit.models.gguf import TYPES
from onebit.models.modelfile import as_chat_fields
from onebit.plan.values import Plan
from onebit.runtime.fleet import Fleet
from onebit.runtime.served_model import ServedModel
from onebit.scheduler.request import Caller
from onebit.wire import Json, dumps

_WEIGHTS_PER_BYTE = {name: weights / size for name, weights, size in TYPES.values()}
_THINKING = re.compile(r"think|reasoning", re.IGNORECASE)
_INFILL_NOTE = "{# A .Suffix is filled in by the engine, without this template. #}\n"
"""Continue offers to fill in the middle only if the template mentions `.Suffix`."""
_MODALITY_NAMES = {"image": "vision", "audio": "audio"}
_NOT_MODEL_INFO = ("general.name", "tokenizer.chat_template", "vocabulary.")
_LONGEST_LIST = 5
_NEVER_SECONDS = 100 * 365 * 86400


def tagged(name: str) -> str:
    return name if ":" in name else name + LATEST


def capabilities(plan: Plan) -> list[str]:
    """Read from the template's text, as Ollama does."""
    if plan.mode != "chat":
        return ["embedding"] if plan.mode == "embedding" else []
    found = ["completion"]
    if plan.supports_tools:
        found.append("tools")
    if _THINKING.search(plan.chat_template or str(plan.model.metadata.get("tokenizer.chat_template", ""))):
        found.append("thinking")
    if plan.model.fills_in_the_middle:
        found.append("insert")
    return found + [_MODALITY_NAMES[each] for each in input_modalities(plan) if each in _MODALITY_NAMES]


def _parameter_count(model: ModelFacts) -> int:
    return round(sum(size * _WEIGHTS_PER_BYTE.get(name, 0) for name, size in model.weight_types.items()))


def _details(model: ModelFacts) -> Json:
    count = _parameter_count(model)
    return {
        "parent_model": "",
        "format": "gguf" if model.tensors else "",
        "family": model.architecture,
        "families": [model.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M" if count else "",
        "quantization_level": model.quant or "",
    }


def _modified_at(model: ModelFacts) -> str:
    try:
        return timestamp(model.path.stat().st_mtime)
    except OSError:
        return timestamp(STARTED)


def _entry(plan: Plan, name: str) -> Json:
    """The digest tells models apart. It is no hash of the weights, which would take minutes."""
    identity = ascii((name, plan.model.path, plan.model.size)).encode()
    return {
        "name": tagged(name),
        "model": tagged(name),
        "size": plan.model.size,
        "digest": hashlib.sha256(identity).hexdigest(),
        "details": _details(plan.model),
    }


def tags(fleet: Fleet, caller: Caller) -> Json:
    entries = []
    for model, name in offered(fleet, caller):
        more = {"modified_at": _modified_at(model.plan.model), "capabilities": capabilities(model.plan)}
        entries.append(_entry(model.plan, name) | more)
    return {"models": entries}


def _loaded(model: ServedModel) -> Json:
    plan, deadline = model.plan, model.idle_deadline
    demand = plan.memory.demand
    on_gpus = demand.total - demand.host
    # Ollama's clients read any difference between the two sizes as layers on the CPU. Buffers alone are not that.
    wholly_on_gpus = on_gpus >= plan.memory.parts.get("weights", 0) > 0
    return _entry(plan, plan.name) | {
        "size": on_gpus if wholly_on_gpus else demand.total,
        "size_vram": on_gpus,
        "expires_at": timestamp(
            time.time() + (_NEVER_SECONDS if deadline is None else deadline - time.monotonic())
        ),
        "context_length": plan.limits.longest_context,
    }


def running(fleet: Fleet, caller: Caller) -> Json:
    models = dict.fromkeys(model for model, _ in offered(fleet, caller))
    return {"models": [_loaded(model) for model in models if model.resident]}


def _info(model: ModelFacts, verbose: bool) -> Json:
    """`ollama show` crashes on a projector that lacks the last two keys."""
    header: Json = {
        key: [] if isinstance(value, list) and len(value) > _LONGEST_LIST and not verbose else value
        for key, value in model.metadata.items()
        if not key.startswith(_NOT_MODEL_INFO)
    }
    return header | {
        "general.architecture": model.architecture,
        "general.parameter_count": _parameter_count(model),
    }


def _parameters(plan: Plan, name: str) -> Iterator[tuple[str, Any]]:
    yield "num_ctx", plan.limits.longest_context
    preset = (plan.settings.presets or {}).get(preset_named(plan, name) or "", {})
    from_modelfile = (
        as_chat_fields(plan.modelfile.options, plan.limits.longest_context) if plan.modelfile else {}
    )
    for key, value in {**from_modelfile, **preset.get("defaults", {}), **preset.get("force", {})}.items():
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, str | int | float):
                yield "num_predict" if key == "max_tokens" else key, each


def show(plan: Plan, name: str, verbose: bool) -> Json:
    """The context is the one that is served, wherever a client may look for it."""
    model, able = plan.model, capabilities(plan)
    own = {
        "general.basename": name.removesuffix(LATEST),
        f"{model.architecture}.context_length": plan.limits.longest_context,
    }
    shown = {
        "details": _details(model),
        "model_info": _info(model, verbose) | own,
        "capabilities": able,
        "parameters": "\n".join(
            f"{key:<30} {dumps(value).decode()}" for key, value in _parameters(plan, name)
        ),
        "template": (_INFILL_NOTE if "insert" in able else "") + (plan.chat_template or ""),
        "modified_at": _modified_at(model),
    }
    if plan.modelfile and plan.modelfile.system:
        shown["system"] = plan.modelfile.system
    return shown | {"projector_info": _info(plan.projector, verbose)} if plan.projector else shown
