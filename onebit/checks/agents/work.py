"""Running the agents' conversations against a server, and what that cost."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, Literal, TypeVar

from onebit.checks.agents import counting
from onebit.checks.agents.counting import Turn
from onebit.checks.agents.script import AgentShape, ScriptedAgent, ScriptedChat, write_agents
from onebit.checks.client import Client, at_once
from onebit.checks.generation import Generation
from onebit.checks.workloads import PromptWriter

T = TypeVar("T")
CountedBy = Literal["engine", "answers"]


@dataclass(frozen=True)
class AgentRun:
    """A count is None where the server does not tell enough."""

    replies: tuple[Generation, ...]
    seconds: float
    computed: int | None
    counted_by: CountedBy | None
    least: int | None

    @property
    def ratio(self) -> float | None:
        """Prompt tokens computed, over the least possible."""
        return self.computed / self.least if self.computed is not None and self.least else None

    @property
    def waits(self) -> list[float]:
        """Each request's seconds to its first token, sorted."""
        return sorted((reply.first_token or reply.ended) - reply.started for reply in self.replies)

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
        figures = ("computed", "counted_by", "least", "ratio", "seconds", "wait_median", "wait_p95")
        return {key: getattr(self, key) for key in figures} | {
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
        self._perfect = counting.PerfectCache()

    def run(self, client: Client, turns: int | None = None) -> AgentRun:
        """Runs each agent's next turns, or all that are left. What earlier runs sent counts as known."""
        rounds = range(self._rounds_done, self.shape.turns)[:turns]
        if not rounds:
            raise ValueError("The conversations have no turn left.")
        earlier = list(self._turns)
        before, start = counting.engine_counter(client), time.perf_counter()
        if self.shape.order == "at-once":
            at_once(lambda agent: self._take_turns(client, agent, rounds), self.agents)
        else:
            for number in rounds:
                for agent in self.agents:
                    self._take_turns(client, agent, [number])
        seconds, after = time.perf_counter() - start, counting.engine_counter(client)
        self._rounds_done = rounds.stop

        new = self._turns[len(earlier) :]
        least = counting.least_by_tokens(client, new, self._perfect) if client.native else None
        return AgentRun(
            tuple(turn.reply for turn in new),
            seconds,
            *_computed(before, after, counting.computed_by_answers(new)),
            least or counting.least_by_usage(client, new, earlier),
        )

    def _take_turns(self, client: Client, agent: ScriptedAgent, numbers: Sequence[int]) -> None:
        def run_errand(errand: ScriptedChat) -> None:
            for _ in errand.questions:
                self._ask(client, errand)

        for number in numbers:
            self._ask(client, agent.conversation)
            self._for_each(run_errand, agent.errands[number])

    def _for_each(self, work: Callable[[T], None], items: Sequence[T]) -> None:
        if self.shape.order == "at-once":
            at_once(work, items)
        else:
            for item in items:
                work(item)

    def _ask(self, client: Client, conversation: ScriptedChat) -> None:
        number = len(conversation.replies)
        reply = client.converse(conversation.messages(number), self.shape.tokens, ignore_eos=True)
        conversation.replies.append(reply)
        self._turns.append(Turn(conversation, number))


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
