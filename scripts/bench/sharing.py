"""Several requests on one engine: with onebit's patches, without them, and on the bare engine."""

import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from onebit.bench.agents import SHARED, choose_shapes, run_agents
from onebit.bench.long_prompt import beside_long_prompt
from onebit.verify.client import Client
from onebit.verify.timing import Lane, Meter
from scripts import testbed
from scripts.bench.agents import SLOTS, client_of, context_for, empty_slots
from scripts.bench.rig import Rig, report

_NEIGHBOURS = {(0, 2): (0, 1), (0, 3): (0, 1), (0, 1, 3): (0, 1, 2), (0, 2, 3): (0, 1, 2)}
_ACCEPTANCE = {"never accepted": "0,0", "accepted": "0.8,0.6"}


@dataclass(frozen=True)
class Setup:
    model: Path
    device: str
    patched: Path
    plain: Path
    repeats: int = 3
    earlier: Path | None = None
    """The program of an earlier onebit, to compare with."""

    def serve(self, engine: Path, context: int, *more: object, program: Path | None = None) -> list[object]:
        start = [program] if program else [sys.executable, "-m", "onebit"]
        where = ["--llama-server", engine, "--device", self.device]
        return [*start, "serve", self.model, *where, "-np", SLOTS, "-c", context, *more]

    def both(self, context: int, *more: object) -> dict[str, list[object]]:
        engines = {"patched": self.patched, "plain": self.plain}
        return {name: self.serve(engine, context, *more) for name, engine in engines.items()}


@contextmanager
def all_running(commands: Mapping[str, list[object]]) -> Iterator[dict[str, Client]]:
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        clients = pool.map(lambda command: stack.enter_context(client_of(command)), commands.values())
        yield dict(zip(commands, clients, strict=True))


def in_turns(
    clients: Mapping[str, Client], repeats: int, work: Callable[[Client, int], Any]
) -> dict[str, list]:
    """The arms take turns to go first."""
    found: dict[str, list] = {name: [] for name in clients}
    for repeat in range(repeats):
        for name in reversed(found) if repeat % 2 else found:
            found[name].append(work(clients[name], repeat))
    return found


def _warm_up(clients: Mapping[str, Client], work: Callable[[Client], object]) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(work, clients.values()))


def _decode_speeds(clients: Mapping[str, Client], lane: Lane, repeats: int) -> dict[str, float]:
    """Tokens a second, of all streams together."""
    _warm_up(clients, lambda client: Meter(client, 0).warm_up([lane]))
    runs = in_turns(clients, repeats, lambda client, repeat: Meter(client, 0).batch(lane, repeat).decode)
    return {name: median(speeds) * lane.concurrency for name, speeds in runs.items()}


def gaps(clients: Mapping[str, Client], repeats: int) -> None:
    groups = dict.fromkeys([*_NEIGHBOURS.values(), *_NEIGHBOURS])
    speeds = {slots: _decode_speeds(clients, Lane(len(slots), 32, slots=slots), repeats) for slots in groups}
    for name in clients:
        for slots, neighbours in _NEIGHBOURS.items():
            apart, together = speeds[slots][name], speeds[neighbours][name]
            figure = f"{apart / together:.2f} ({apart:.0f} and {together:.0f} tok/s)"
            report(
                f"{name}, slots {slots} over {neighbours}", figure, apart >= 0.9 * together, "at least 0.9"
            )


def long_prompt(clients: Mapping[str, Client], tokens: int, repeats: int) -> None:
    def measure(client: Client, repeat: int) -> Any:
        return beside_long_prompt(client, tokens, repeat, delay=0.3)

    _warm_up(clients, lambda client: beside_long_prompt(client, tokens // 8, "warm-up"))
    for name, runs in in_turns(clients, repeats, measure).items():
        alone, shared, first, pause = (
            median(getattr(run, key) for run in runs)
            for key in ("alone", "shared", "first_token", "longest_pause")
        )
        most = 0.1 if name.startswith("patched") else 0.3
        print(f"{name}, {runs[0].tokens} tokens in {alone:.2f} s alone")
        report(
            "  a chat's first token, over that",
            f"{first / alone:.3f}",
            first <= most * alone,
            f"at most {most}",
        )
        report("  the long prompt, over that", f"{shared / alone:.2f}", shared <= 1.3 * alone, "at most 1.3")
        report("  a stream's longest pause", f"{pause:.2f} s", pause <= 1.5, "at most 1.5 s")


def cliffs(setup: Setup, tokens: int) -> None:
    with all_running(setup.both(SLOTS * (tokens + 1024), "--spec", "none")) as clients:
        gaps(clients, setup.repeats)
        long_prompt(clients, tokens, setup.repeats)


def drafts(setup: Setup) -> None:
    """For a model with an MTP head. The engine accepts drafts at the given rates, whatever the weights."""
    commands = {"no draft": setup.serve(setup.patched, 8192, "--spec", "none")}
    for what, rates in _ACCEPTANCE.items():
        arms = setup.both(8192, "--spec", "mtp", "--", "--spec-synth-rates", rates)
        commands |= {f"{what}, {name}": command for name, command in arms.items()}
    with all_running(commands) as clients:
        for streams in (1, SLOTS):
            speeds = _decode_speeds(clients, Lane(streams, 32, tokens=256), setup.repeats)
            for name, speed in speeds.items():
                print(
                    f"{streams} streams, {name}: {speed:.0f} tok/s, {speed / speeds['no draft']:.2f} of no draft"
                )


def shared_workload(setup: Setup, unit: int) -> None:
    (shape,) = choose_shapes(replace(SHARED, unit=unit), None)
    context, layers = context_for(shape), 0 if setup.device == "cpu" else 99
    commands = {
        "bare": [setup.plain, "-m", setup.model, "--metrics", "-c", context, "-ngl", layers],
        "patched": setup.serve(setup.patched, context, "--spec", "none"),
    }
    if setup.earlier:
        commands["earlier"] = setup.serve(setup.plain, context, program=setup.earlier)

    def measure(client: Client, repeat: int) -> Any:
        empty_slots(client)
        return run_agents(client, shape, repeat)

    with all_running(commands) as clients:
        short = replace(shape, unit=unit // 4, turns=2, tokens=32, tool_seconds=0.5)
        _warm_up(clients, lambda client: run_agents(client, short, "warm-up"))
        runs = in_turns(clients, setup.repeats, measure)
    for name, own in runs.items():
        print(f"{name}: {median(run.ratio for run in own):.2f} of the least")
        for key, aim in (("agent_turn", 1.5), ("chat_turn", 2.5)):
            times = median(
                getattr(bare, key) / getattr(run, key) for bare, run in zip(runs["bare"], own, strict=True)
            )
            figure = f"{', '.join(f'{getattr(run, key):.2f}' for run in own)} s, {times:.2f} times as fast"
            report(f"  {key}", figure, times >= aim if name == "patched" else None, str(aim))


def on_the_cpu(rig: Rig) -> None:
    """A CPU hides gaps, and reads 20,000 tokens too slowly to repeat."""
    setup = Setup(rig.model, "cpu", rig.engine, testbed.plain_engine())
    with all_running(setup.both(SLOTS * 4096)) as clients:
        long_prompt(clients, 2400, setup.repeats)
