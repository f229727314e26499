"""Device profiles: for each device, how to build an engine, what to launch it with, and its rules."""

from functools import cache
from typing import Literal

from pydantic import BaseModel, ConfigDict

from onebit.config import folders, yamlfile

GPU_DEVICES = ("hrx", "hip", "vulkan")
STRICTEST_HRX_PIN = "hrx"
"""An HRX engine that comes from no pin, or is not built yet, counts as this one."""


class _Data(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class When(_Data):
    """Every condition that is given must hold. A list holds when the fact is among its items."""

    mode: tuple[str, ...] | None = None
    several_slots: bool | None = None
    slots_over: int | None = None
    delta_net: bool | None = None
    mla: bool | None = None
    flash_attn: tuple[str, ...] | None = None
    architecture: tuple[str, ...] | None = None
    weight_types: tuple[str, ...] | None = None
    speculation: tuple[str, ...] | None = None
    gfx: tuple[str, ...] | None = None
    gfx_not: tuple[str, ...] | None = None
    kv_type_not: tuple[str, ...] | None = None
    context_over: int | None = None
    ubatch_over: int | None = None
    draft_max_over: int | None = None
    unfit_gfx_override: bool | None = None
    """For a rule with `drop_exported`, which takes no other condition."""
    variable_set: str | None = None


class Rule(_Data):
    id: str
    when: When
    why: str
    hint: str = ""
    family: str | None = None
    """The engine family that it concerns."""
    pins: tuple[str, ...] = ()
    """The pins that it holds on; empty for all."""
    except_pins: tuple[str, ...] = ()
    verdict: Literal["warn", "refuse"] | None = None
    silent_fault: bool = False
    """True where going past it gives wrong answers and no error."""
    check_long_prompt: bool = False
    drop_exported: str | None = None
    """NAME or NAME=VALUE: a variable that reaches the engine only when the settings give it."""
    args: tuple[str, ...] = ()
    merge_env: dict[str, str] = {}
    env: dict[str, str | None] = {}
    max_auto_context: int | None = None
    repeatable: bool = True
    """False where identical requests may get different answers, so that hash checks skip."""


class Build(_Data):
    pin: str
    cmake: dict[str, str] = {}
    cmake_by_gfx: dict[str, dict[str, str]] = {}
    gfx: tuple[str, ...] = ()
    """The only targets that have kernels; empty when any will do."""


class DeviceProfile(_Data):
    name: str
    prefix: str
    """How `--list-devices` names this back end's devices, less their number."""
    nodes: tuple[Literal["kfd", "render"], ...] = ()
    auto_slots: int
    args: tuple[str, ...]
    why: dict[str, str]
    build: Build
    rules: tuple[Rule, ...] = ()


@cache
def device_profile(name: str) -> DeviceProfile:
    """One device's profile, with `common.yaml` merged in."""
    common = yamlfile.load(folders.shipped("profiles/devices/common.yaml"))
    own = yamlfile.load(folders.shipped(f"profiles/devices/{name}.yaml"))
    own["build"]["cmake"] = common["cmake"] | own["build"].get("cmake", {})
    own["args"] = own["args"] + common["args"]
    own["why"] = common["why"] | own.get("why", {})
    own["rules"] = own.get("rules", []) + common["rules"]
    return DeviceProfile(name=name, **own)
