"""The agents workload: running scripted conversations, and how many prompt tokens they cost."""

import math
import random
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean, median
from typing import Any, Literal

from onebit.bench import token_counts
from onebit.bench.token_counts import Turn
from onebit.engines.generation import Generation
from onebit.errors import UsageError
from onebit.verify.agent_script import AgentShape, ScriptedAgent, ScriptedChat, write_agents
from onebit.verify.client import Client, concurrently
from onebit.verify.timing import summary
from onebit.verify.workloads import PromptWriter

CountedBy = Literal["engine", "answers"]
_LEAST_UNIT = 16
_FIGURES = (
    "computed",
    "least",
    "ratio",
    "seconds",
    "wait_median",
    "wait_p95",
    "agent_turn",
    "chat_turn",
    "longest_pause",
)


@dataclass(frozen=True)
class AgentRun:
    """A count is None where the server does not tell enough."""

    replies: tuple[Generation, ...]
    seconds: float
    computed: int | None
    counted_by: CountedBy | None
    least: int | None
    agent_turn: float | None = None
    """The mean seconds from a request to the end of its answer."""
    chat_turn: float | None = None
    """The same, for the person."""

    @property
    def longest_pause(self) -> float:
        return max(reply.longest_pause for reply in self.replies)

    @property
    def ratio(self) -> float | None:
        """Prompt tokens computed, over the least possible."""
        return self.computed / self.least if self.computed is not None and self.least else None

    @property
    def waits(self) -> list[float]:
        """Each request's seconds to its first token, sorted."""
        return sorted(reply.wait for reply in self.replies)

    @property
    def wait_median(self) -> float:
        return median(self.waits)

    @property
    def wait_p95(self) -> float:
        return self.waits[math.ceil(0.95 * len(self.replies)) - 1]

    @property
    def aggregate(self) -> float:
        """Completion tokens over the wall time."""
        return sum(reply.completion_tokens or 0 for reply in self.replies) / self.seconds

    def to_json(self) -> dict[str, Any]:
        start = min(reply.started for reply in self.replies)
        return {key: getattr(self, key) for key in (*_FIGURES, "counted_by")} | {
            "requests": [reply.to_json(start) for reply in self.replies]
        }


class AgentWork:
    """One set of conversations, which can be run in parts and go on at another server.

    work = AgentWork(client, AgentShape(agents=8, order="at-once"), seed=1)
    first = work.run(client, turns=3)
    rest = work.run(client_after_a_restart)
    """

    def __init__(self, client: Client, shape: AgentShape, seed: int | str) -> None:
        self.shape = shape
        self.agents = write_agents(shape, PromptWriter(client), random.Random(f"{seed} {shape}"))
        self._rounds_done = 0
        self._turns: list[Turn] = []
        self._perfect = token_counts.PerfectCache()

    def run(self, client: Client, turns: int | None = None) -> AgentRun:
        """Runs each agent's next turns, or all that are left. What earlier runs sent counts as known."""
        rounds = range(self._rounds_done, max(len(agent.pauses) for agent in self.agents))[:turns]
        if not rounds:
            raise ValueError("The conversations have no turn left.")
        earlier = list(self._turns)
        before, start = token_counts.engine_counter(client), time.perf_counter()
        if self.shape.order == "at-once":
            concurrently(lambda agent: self._take_turns(client, agent, rounds), self.agents)
        else:
            for number in rounds:
                for agent in self.agents:
                    self._take_turns(client, agent, [number])
        seconds, after = time.perf_counter() - start, token_counts.engine_counter(client)
        self._rounds_done = rounds.stop

        new = self._turns[len(earlier) :]
        person = self.agents[-1].conversation if self.shape.has_person else None
        least = token_counts.least_by_tokens(client, new, self._perfect) if client.native else None
        return AgentRun(
            tuple(turn.reply for turn in new),
            seconds,
            *_computed(before, after, token_counts.computed_by_answers(new)),
            least or token_counts.least_by_usage(client, new, earlier),
            agent_turn=_mean_seconds(turn for turn in new if turn.conversation is not person),
            chat_turn=_mean_seconds(turn for turn in new if turn.conversation is person),
        )

    def _take_turns(self, client: Client, agent: ScriptedAgent, numbers: Sequence[int]) -> None:
        def run_side_chat(side_chat: ScriptedChat) -> None:
            for _ in side_chat.questions:
                self._ask(client, side_chat)

        for number in (each for each in numbers if each < len(agent.pauses)):
            time.sleep(agent.pauses[number])
            self._ask(client, agent.conversation)
            if self.shape.order == "at-once":
                concurrently(run_side_chat, agent.side_chats[number])
            else:
                for side_chat in agent.side_chats[number]:
                    run_side_chat(side_chat)

    def _ask(self, client: Client, conversation: ScriptedChat) -> None:
        number = len(conversation.replies)
        reply = client.chat(conversation.messages(number), conversation.tokens, ignore_eos=True)
        conversation.replies.append(reply)
        self._turns.append(Turn(conversation, number))


def _mean_seconds(turns: Iterable[Turn]) -> float | None:
    seconds = [turn.reply.ended - turn.reply.started for turn in turns]
    return fmean(seconds) if seconds else None


def _computed(
    before: int | None, after: int | None, by_answers: int | None
) -> tuple[int | None, CountedBy | None]:
    """Prefers the engine's counter, unless it grew by less than the answers took: then it has restarted."""
    if before is not None and after is not None and after - before >= 0.99 * (by_answers or 0):
        return after - before, "engine"
    return by_answers, None if by_answers is None else "answers"


def run_agents(client: Client, shape: AgentShape, seed: int | str = 0) -> AgentRun:
    """One seed gives the same prompts on any server with the same tokenizer. Use it once on each."""
    return AgentWork(client, shape, seed).run(client)


@dataclass(frozen=True)
class AgentOptions:
    """None leaves the choice to onebit."""

    shapes: tuple[str, ...] = ("in-turn", "at-once", "among-helpers")
    agents: int = AgentShape.agents
    unit: int | None = None
    turns: int = AgentShape.turns
    helpers: int | None = None
    titles: bool | None = None
    tokens: int = AgentShape.tokens
    repeats: int = 1


SHARED = AgentOptions(shapes=("shared",), agents=3, tokens=200)
"""The shared workload: answers of a real length, and one person beside the agents."""


def check_shape_fits(shape: AgentShape, ctx_per_slot: int | None) -> None:
    if ctx_per_slot and shape.context_needed > ctx_per_slot:
        raise UsageError(
            f"A conversation of {shape.units} units of {shape.unit} tokens does not fit a slot of {ctx_per_slot}.",
            f"Lower --unit or --turns, or give a slot {shape.context_needed} tokens with --ctx-per-slot.",
        )


def choose_shapes(options: AgentOptions, ctx_per_slot: int | None) -> list[AgentShape]:
    """A unit that the user did not give shrinks until the longest conversation fits a slot."""
    base = AgentShape(options.agents, turns=options.turns, tokens=options.tokens)
    if options.shapes == SHARED.shapes:
        base = base.shared()
    unit = options.unit or base.unit
    if options.unit is None and ctx_per_slot:
        room = ctx_per_slot - replace(base, unit=0, has_person=False).context_needed
        unit = max(min(unit, room // base.units), _LEAST_UNIT)
    base = replace(base, unit=unit)
    check_shape_fits(base, ctx_per_slot)
    shapes = []
    for name in options.shapes:
        shape = {"among-helpers": base.among_helpers(), "shared": base}.get(name, replace(base, order=name))
        if options.helpers is not None:
            shape = replace(shape, helpers=options.helpers)
        if options.titles is not None:
            shape = replace(shape, titles=options.titles)
        shapes.append(shape)
    return shapes


def shape_json(shape: AgentShape, runs: Sequence[AgentRun]) -> dict[str, Any]:
    figures = {key: summary([getattr(run, key) for run in runs]) for key in _FIGURES}
    return {"label": shape.label, **asdict(shape), **figures, "samples": [run.to_json() for run in runs]}


def notes_on(runs: Sequence[AgentRun]) -> list[str]:
    notes = []
    if any(run.counted_by == "answers" for run in runs):
        notes.append(
            "The engine's counter could not be used, so tokens computed are added up from the answers. "
            "A bare llama-server has that counter with --metrics."
        )
    if any(run.computed is None for run in runs):
        notes.append("The server does not say how many prompt tokens it computed, so only times are given.")
    return notes
