"""What the instance says about itself: its health and its status."""

import os
import time
from dataclasses import asdict
from typing import Any

from onebit import __version__
from onebit.gateway.proxy import Proxy
from onebit.gateway.request_log import RequestLog
from onebit.host.machine import read_machine
from onebit.plan.pools import HOST, fill_pools
from onebit.runtime.fleet import Fleet
from onebit.runtime.served_model import ServedModel
from onebit.runtime.supervisor import ModelState

STARTED = time.time()


def unready_reason(fleet: Fleet) -> str | None:
    """None when requests can be served. One of several models being down does not make the rest unhealthy."""
    if fleet.refusal:
        return fleet.refusal.message
    down = [
        m for m in fleet.models.values() if m.supervisor.state not in (ModelState.READY, ModelState.UNLOADED)
    ]
    swapping = len(fleet.models) > 1 and not all(m.supervisor.state is ModelState.FAILED for m in down)
    if fleet.started.is_set() and (len(down) < len(fleet.models) or swapping):
        return None
    states = (
        f"{m.name} is {m.supervisor.state}{f': {d}' if (d := m.supervisor.detail) else ''}" for m in down
    )
    return "; ".join(states) or "starting"


def _model_status(model: ServedModel, proxy: Proxy, request_log: RequestLog) -> dict[str, Any]:
    supervisor, plan, history = model.supervisor, model.plan, request_log.history(model)
    failure = supervisor.last_failure
    stall = supervisor.engine.stall_detail if supervisor.engine else ""
    from_engine = supervisor.engine.warnings if supervisor.engine else ()
    notices = (
        *history.warnings.values(),
        *plan.warnings,
        *from_engine,
        *model.corrections,
        model.leaks.warning,
    )
    return {
        "name": model.name,
        "aliases": plan.aliases,
        "presets": list(plan.settings.presets or ()),
        "profile": plan.profile,
        "supports_tools": plan.supports_tools,
        "state": str(supervisor.state),
        "detail": stall or supervisor.detail,
        "stalled": bool(stall),
        "load_progress": supervisor.load_progress,
        "device": plan.device,
        "engine_pid": supervisor.engine.child.pid if supervisor.engine else None,
        "engine_socket": str(supervisor.engine.address if supervisor.engine else supervisor.socket),
        "command": supervisor.command if supervisor.engine else plan.command,
        "engine_patches": sorted(supervisor.engine.capabilities.patches) if supervisor.engine else None,
        "slots": plan.limits.slots,
        **proxy.describe(model),
        "ctx_per_slot": plan.limits.ctx_per_slot,
        "longest_context": plan.limits.longest_context,
        "requests": history.requests,
        "restarts": dict(supervisor.restarts),
        "last_failure": failure
        and {key: getattr(failure, key) for key in ("cause", "message", "line", "hint")}
        | {"time": supervisor.failed_at},
        "warnings": [asdict(notice) for notice in notices if notice],
        "held": model.leaks.to_json(plan),
        "recent": list(history.recent),
        "acceptance": history.acceptance(),
        "plan": plan.to_json(),
    }


def model_statuses(fleet: Fleet, proxy: Proxy, request_log: RequestLog) -> list[dict[str, Any]]:
    return [_model_status(model, proxy, request_log) for model in fleet.models.values()]


def _memory(fleet: Fleet) -> dict[str, Any]:
    machine = read_machine()
    demands = [model.plan.memory.demand for model in fleet.models.values() if model.resident]
    cards = {device.gpu.card for demand in demands for device, _ in demand.devices if device.gpu}
    used: dict[str, int | None] = {}
    total = {HOST: machine.ram_total}
    for gpu in machine.gpus:
        suffix = "" if cards == {gpu.card} else f" {gpu.card}"
        used |= {f"VRAM{suffix}": gpu.vram_used, f"GTT{suffix}": gpu.gtt_used}
        total |= {f"VRAM{suffix}": gpu.vram_total, f"GTT{suffix}": gpu.gtt_total}
    if machine.ram_total and machine.ram_available is not None:
        used[HOST] = machine.ram_total - machine.ram_available
    pools = [
        {
            "name": p.name,
            "capacity_bytes": p.capacity_bytes,
            "planned_bytes": p.needed_bytes,
            "used_bytes": used.get(p.name),
            "total_bytes": total.get(p.name),
        }
        for p in fill_pools(demands, machine.ram_total)
    ]
    return {"available_bytes": machine.ram_available, "pools": pools}


def instance_status(
    fleet: Fleet, proxy: Proxy, request_log: RequestLog, address: dict[str, Any]
) -> dict[str, Any]:
    reason = unready_reason(fleet)
    statuses = model_statuses(fleet, proxy, request_log)
    return {
        "version": __version__,
        "pid": os.getpid(),
        **address,
        "uptime_seconds": time.time() - STARTED,
        "ready": reason is None,
        "detail": reason or "",
        "profiles": [each["profile"] for each in statuses if each["profile"]],
        "fallback_model": fleet.server.fallback_model,
        "memory": _memory(fleet),
        "models": statuses,
    }
