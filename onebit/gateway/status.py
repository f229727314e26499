"""What the instance says about itself: its health, its status and its list of models."""

import os
import time
from dataclasses import asdict
from typing import Any

from onebit import __version__
from onebit.gateway.traffic import Traffic
from onebit.host.machine import read_machine
from onebit.planning.pools import HOST, fill_pools
from onebit.runtime.fleet import Fleet, Member
from onebit.runtime.supervisor import State

STARTED = time.time()


def unready_reason(fleet: Fleet) -> str | None:
    """None when requests can be served. One of several models being down does not make the rest unhealthy."""
    if fleet.refusal:
        return fleet.refusal.message
    down = [m for m in fleet.members.values() if m.supervisor.state not in (State.READY, State.UNLOADED)]
    swapping = len(fleet.members) > 1 and not all(m.supervisor.state is State.FAILED for m in down)
    if fleet.started and (len(down) < len(fleet.members) or swapping):
        return None
    states = (
        f"{m.name} is {m.supervisor.state}{f': {d}' if (d := m.supervisor.detail) else ''}" for m in down
    )
    return "; ".join(states) or "starting"


def model_status(member: Member, traffic: Traffic) -> dict[str, Any]:
    supervisor, plan, lane = member.supervisor, member.plan, traffic.lane(member)
    failure = supervisor.last_failure
    return {
        "name": member.name,
        "aliases": plan.aliases,
        "profile": plan.facts.stack.profile,
        "state": supervisor.state.value,
        "detail": supervisor.detail,
        "load_progress": supervisor.load_progress,
        "device": plan.device,
        "engine_pid": supervisor.engine.child.pid if supervisor.engine else None,
        "engine_socket": str(supervisor.socket),
        "slots": plan.slots,
        "busy": min(lane.admission.busy, plan.slots) if supervisor.engine else 0,
        "queued": lane.accepted - lane.running,
        "ctx_per_slot": plan.ctx_per_slot,
        "requests": lane.history.requests,
        "restarts": dict(supervisor.restarts),
        "last_failure": failure
        and {key: getattr(failure, key) for key in ("cause", "message", "line", "hint")},
        "warnings": [asdict(notice) for notice in (*lane.history.warnings.values(), *plan.warnings)],
        "recent": list(lane.history.recent),
        "acceptance": lane.history.acceptance(),
        "plan": plan.to_json(),
    }


def _memory(fleet: Fleet) -> dict[str, Any]:
    machine = read_machine()
    demands = [member.plan.memory.demand for member in fleet.members.values() if member.resident]
    cards = {device.gpu.card for demand in demands for device, _ in demand.devices if device.gpu}
    used: dict[str, int | None] = {}
    for gpu in machine.gpus:
        for name, size in (("VRAM", gpu.vram_used), ("GTT", gpu.gtt_used)):
            used[name if cards == {gpu.card} else f"{name} {gpu.card}"] = size
    if machine.ram_total and machine.ram_available is not None:
        used[HOST] = machine.ram_total - machine.ram_available
    pools = [
        {
            "name": p.name,
            "capacity_bytes": p.capacity_bytes,
            "planned_bytes": p.needed_bytes,
            "used_bytes": used.get(p.name),
        }
        for p in fill_pools(demands, machine.ram_total)
    ]
    return {"available_bytes": machine.ram_available, "pools": pools}


def instance_status(fleet: Fleet, traffic: Traffic, address: dict[str, Any]) -> dict[str, Any]:
    reason = unready_reason(fleet)
    models = [model_status(member, traffic) for member in fleet.members.values()]
    return {
        "version": __version__,
        "pid": os.getpid(),
        **address,
        "uptime_seconds": time.time() - STARTED,
        "ready": reason is None,
        "detail": reason or "",
        "profiles": [model["profile"] for model in models if model["profile"]],
        "memory": _memory(fleet),
        "models": models,
    }


def model_card(member: Member, name: str) -> dict[str, Any]:
    """In the shapes of both OpenAI and Anthropic. The context is what a request can really count on."""
    plan = member.plan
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
        "state": member.supervisor.state.value,
        "context_length": plan.ctx_per_slot,
        "max_model_len": plan.ctx_per_slot,
        "meta": {"n_ctx": plan.ctx_per_slot, "n_ctx_train": plan.facts.model.training_context},
    }


def model_list(fleet: Fleet) -> dict[str, Any]:
    cards = [model_card(member, name) for member in fleet.members.values() for name in member.plan.aliases]
    return {
        "object": "list",
        "data": cards,
        "has_more": False,
        "first_id": cards[0]["id"],
        "last_id": cards[-1]["id"],
    }
