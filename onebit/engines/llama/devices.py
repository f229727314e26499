"""Finding the llama-server, the GPUs and the RPC workers that one value of `--device` stands for."""

import os
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from onebit.builds import probe, store
from onebit.builds.pins import get_pin
from onebit.builds.rpc import ask_worker
from onebit.config.devices import DeviceProfile
from onebit.config.layers import Stack
from onebit.engines.llama.planning.environment import Environment
from onebit.engines.llama.planning.facts import EngineFacts
from onebit.engines.llama.planning.flag_table import parse_help
from onebit.engines.llama.planning.layout import given_shares, picks_devices_by_position
from onebit.engines.llama.planning.request import requested_flags
from onebit.errors import EngineError, OnebitError, RefusedError, UsageError
from onebit.host import instances
from onebit.host.machine import Machine
from onebit.host.rocm import find_libhsa
from onebit.plan import gpus
from onebit.plan.environment import applied
from onebit.plan.gpu_choice import Candidates, GpuNotUpError, candidates
from onebit.plan.pools import Accelerator
from onebit.plan.values import Notice


class NotBuiltError(EngineError):
    def __init__(self, device: str) -> None:
        super().__init__(f"No engine is built for {device}.", f"Run `onebit build --device {device}`.")
        self.device = device


@dataclass(frozen=True)
class FoundDevices:
    engine: EngineFacts
    workers: tuple[Accelerator, ...]
    local: Candidates
    libhsa: Path | None
    env: Mapping[str, str]
    notices: tuple[Notice, ...]

    @property
    def accelerators(self) -> tuple[Accelerator, ...]:
        return (*self.workers, *self.local.first_choice)


def _find_engine(stack: Stack, device: str) -> tuple[Path | None, store.EngineRecord | None]:
    settings = stack.settings
    if settings.llama_server:
        path = Path(settings.llama_server)
        path = path / "llama-server" if path.is_dir() else path
        if not path.exists():
            raise EngineError(
                f"There is no llama-server at {path}.", "Check --llama-server, or run `onebit build`."
            )
        return path, store.engine_with_binary(path)
    record = store.get_engine(settings.engine) if settings.engine else store.current_engine(device)
    if settings.family and not settings.engine and not (record and record.family == settings.family):
        suited = [e for e in store.list_engines() if e.family == settings.family and device in e.devices]
        record = suited[-1] if suited else record
    return record.binary if record else None, record


def _engine_facts(
    stack: Stack, binary: Path, record: store.EngineRecord | None, env: Mapping[str, str]
) -> EngineFacts:
    name, family, pin = (record.name, record.family, record.pin) if record else (None, None, None)
    flag_table = parse_help(probe.help_text(binary, env))
    backends = record.devices if record else probe.backends_beside(binary) or ()
    # A script may start another build than it did when a cache was kept.
    identity = probe.identity(binary) or (probe.version(binary) if stack.settings.keep_cache else None)
    return EngineFacts(binary, name, family, pin, identity, flag_table=flag_table, backends=backends)


def _family_problem(stack: Stack, record: store.EngineRecord | None) -> RefusedError:
    family = stack.settings.family
    has = f", and engine {record.name} is of the {record.family} family" if record else ""
    how = f"onebit engine add NAME --binary PATH --family {family}"
    return RefusedError(
        f"{str(stack.source('family')).capitalize()} needs an engine of the {family} family{has}.",
        "Run `onebit build --device hrx`." if family == "hrx" else f"Build that fork, then run `{how}`.",
    )


def find_devices(stack: Stack, profile: DeviceProfile, machine: Machine, strict: bool) -> FoundDevices:
    """When not strict, what stands in the way of a start is a warning, and the plan supposes it mended."""
    notices: list[Notice] = []

    def obstacle(name: str, error: OnebitError) -> None:
        if strict:
            raise error
        notices.append(Notice(name, error.message, error.hint))

    settings, device = stack.settings, profile.name
    binary, record = _find_engine(stack, device)
    if settings.family and record and record.family not in (None, settings.family):
        obstacle("engine-family", _family_problem(stack, record))
        binary, record = None, None
    elif not binary:
        unpinned = settings.family not in (None, get_pin(profile.build.pin).family)
        problem = _family_problem(stack, None) if unpinned else NotBuiltError(device)
        obstacle("engine-not-built", problem)
    elif settings.family and not (record and record.family):
        message = (
            f"This setup needs an engine of the {settings.family} family, and this one's family is unknown."
        )
        add = ["engine", "add", "NAME", "--binary", str(binary), "--family", settings.family]
        notices.append(Notice("engine-family", message, f"Register it with `onebit {shlex.join(add)}`."))

    libhsa = find_libhsa(record.rocm_path if record else None) if device == "hrx" else None
    environment = Environment(stack, os.environ, None)
    if device == "hrx":
        environment.point_to_libhsa(libhsa)
    if binary:
        engine = _engine_facts(stack, binary, record, applied(environment.changes, os.environ))
    else:
        family = settings.family or get_pin(profile.build.pin).family
        engine = EngineFacts(Path("llama-server"), family=family)

    # Before the engine lists its GPUs, since a harmful variable can leave none.
    in_sysfs = gpus.gpus_from_sysfs(profile, machine) if profile.nodes else []
    best = in_sysfs[0].gpu if in_sysfs else None
    environment.drop_harmful(engine.rules_on(profile, stack), stack, best.gfx if best else None)
    env = applied(environment.changes, os.environ)

    local = Candidates()
    if profile.nodes and binary:
        try:
            local = _listed_gpus(stack, profile, machine, binary, record, env)
        except (EngineError, GpuNotUpError) as error:
            obstacle("device-missing", error)
    if in_sysfs and not local.gpus:
        local = _candidates(in_sysfs, stack, profile)
    if profile.nodes and not local.gpus:
        local = Candidates((Accelerator(f"{profile.prefix}0", "a GPU that this machine lacks", None),))
        if not binary:
            notices.append(Notice("device-missing", f"This machine shows no GPU for {device}."))

    workers = _find_workers(settings.rpc, engine, record, obstacle)
    return FoundDevices(engine, workers, local, libhsa, env, tuple(notices))


def _listed_gpus(
    stack: Stack,
    profile: DeviceProfile,
    machine: Machine,
    binary: Path,
    record: store.EngineRecord | None,
    env: Mapping[str, str],
) -> Candidates:
    device, settings = profile.name, stack.settings
    backends = record.devices if record and record.pin else probe.backends_beside(binary)
    if backends is not None and device not in backends:
        raise EngineError(
            f"{binary} was built without the {device} back end.",
            f"Run `onebit build --device {device}` and use that engine, or use --device cpu.",
        )
    listed = [each for each in probe.list_devices(binary, env) if each.id.startswith(profile.prefix)]
    in_sysfs = gpus.gpus_from_sysfs(profile, machine)
    if not listed or (all(each.software for each in listed) and (in_sysfs or settings.device == "auto")):
        gpus.check_access(profile, machine, in_sysfs[0].gpu if in_sysfs else None)
        if not listed or settings.device == "auto":
            message, advice = probe.explain(binary, device, env)
            raise GpuNotUpError(message, f"{advice}\nSee `onebit doctor`, or use --device cpu.")
    local = _candidates(gpus.matched(listed, machine, profile), stack, profile)
    for each in local.first_choice:
        gpus.check_access(profile, machine, each.gpu)
    return local


def _candidates(found: list[Accelerator], stack: Stack, profile: DeviceProfile) -> Candidates:
    flags = requested_flags(stack, None)
    return candidates(
        found,
        profile,
        stack.settings.gpu,
        device_ids=flags.text("--device").split(","),
        by_position=picks_devices_by_position(flags),
        most=len(given_shares(flags)) or None,
    )


def _worker_memory(endpoint: str, engine: EngineFacts, record: store.EngineRecord | None) -> Sequence[int]:
    if not engine.accepts("--rpc"):
        raise UsageError("This engine was built without RPC.", "Use one from `onebit build`.")
    for instance in instances.running():
        if endpoint in instance.workers:
            return instance.workers[endpoint]
    return ask_worker(endpoint, record.rpc_protocol if record else None).memory


def _find_workers(
    endpoints: Iterable[str],
    engine: EngineFacts,
    record: store.EngineRecord | None,
    obstacle: Callable[[str, OnebitError], None],
) -> tuple[Accelerator, ...]:
    """One for each device of each worker. A worker that is missing counts as one device of unknown size."""
    found: list[Accelerator] = []
    for endpoint in endpoints:
        try:
            sizes = _worker_memory(endpoint, engine, record)
        except OnebitError as error:
            obstacle("worker-missing", error)
            sizes = (0,)
        for size in sizes:
            found.append(Accelerator(f"RPC{len(found)}", f"worker {endpoint}", size or None, worker=endpoint))
    return tuple(found)
