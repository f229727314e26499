"""/v1/models: each name that is served, from its plan alone, so that asking starts no engine."""

import time
from typing import Any

from onebit.gateway.model_names import offered
from onebit.gateway.status import STARTED
from onebit.plan.values import Plan
from onebit.runtime.fleet import Fleet
from onebit.runtime.served_model import ServedModel
from onebit.runtime.supervisor import ModelState
from onebit.scheduler.request import Caller

_ENCODERS = {"image": "clip.has_vision_encoder", "audio": "clip.has_audio_encoder"}
_ROUTER_STATES = dict.fromkeys((ModelState.WAITING, ModelState.LOADING, ModelState.WARMING), "loading")


def input_modalities(plan: Plan) -> list[str]:
    metadata = plan.projector.metadata if plan.projector else {}
    return ["text", *(name for name, key in _ENCODERS.items() if metadata.get(key))]


def model_card(model: ServedModel, name: str) -> dict[str, Any]:
    """In the shapes of OpenAI, Anthropic and llama-server."""
    plan, state = model.plan, model.supervisor.state
    limits, facts = plan.limits, plan.model
    return {
        "id": name,
        "object": "model",
        "type": "model",
        "display_name": name,
        "created": int(STARTED),
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(STARTED)),
        "owned_by": "onebit",
        "aliases": plan.aliases,
        "mode": plan.mode,
        "purpose": plan.purpose,
        "state": str(state),
        "status": {"value": _ROUTER_STATES.get(state, "loaded" if model.resident else "unloaded")},
        "tags": [],
        "supports_tools": plan.supports_tools,
        "context_length": limits.ctx_per_slot,
        "max_model_len": limits.ctx_per_slot,
        "longest_context": limits.longest_context,
        "max_input_tokens": limits.longest_context,
        "architecture": {
            "input_modalities": input_modalities(plan),
            "output_modalities": ["audio" if plan.mode == "speech" else "text"],
        },
        "meta": {
            "n_ctx": limits.ctx_per_slot,
            "n_ctx_train": facts.training_context,
            "n_vocab": facts.vocabulary_size,
            "n_embd": facts.number("embedding_length"),
            "size": facts.size,
            "more_context": plan.more_context,
        },
    }


def _capabilities_card(card: dict[str, Any]) -> dict[str, Any]:
    """llama-server lists its model a second time in this shape, and some clients look there for images."""
    multimodal = ["multimodal"] if len(card["architecture"]["input_modalities"]) > 1 else []
    return {
        "name": card["id"],
        "model": card["id"],
        "type": "model",
        "capabilities": ["completion", *multimodal],
    }


def model_list(fleet: Fleet, caller: Caller) -> dict[str, Any]:
    cards = [model_card(model, name) for model, name in offered(fleet, caller)]
    return {
        "object": "list",
        "data": cards,
        "models": [_capabilities_card(card) for card in cards],
        "has_more": False,
        "first_id": cards[0]["id"] if cards else None,
        "last_id": cards[-1]["id"] if cards else None,
    }
