"""Scripted conversations of coding agents. All their text is written before anything is timed."""

import random
from dataclasses import dataclass, field, replace

from onebit.engines.generation import Generation
from onebit.verify.workloads import PromptWriter
from onebit.wire import Json

SYSTEM_UNITS = 12
TASK_UNITS = 4
_TITLE_SYSTEM = "Give the user's task a title of at most five words."
_FRAMING_TOKENS_A_TURN = 32
"""An allowance for the chat template's own tokens and for the label that starts each message."""


@dataclass(frozen=True)
class AgentShape:
    """Agents share a system prompt of 12 units. A first turn is a task of 4 units; each later one adds 1."""

    agents: int = 4
    order: str = "in-turn"
    """Or "at-once"."""
    unit: int = 200
    """In tokens."""
    turns: int = 5
    helpers: int = 0
    """Short conversations, with the same system prompt, that an agent waits for between two of its turns."""
    titles: bool = False
    """Whether each agent's first turn is followed by a request for its title."""
    tokens: int = 8
    """The length of each answer."""

    @property
    def label(self) -> str:
        words = ["1 agent" if self.agents == 1 else f"{self.agents} agents {self.order.replace('-', ' ')}"]
        if self.helpers:
            words.append(f"{self.helpers} {'helper' if self.helpers == 1 else 'helpers'} a turn")
        if self.titles:
            words.append("titles")
        return ", ".join(words)

    @property
    def units(self) -> int:
        """The length of an agent's last prompt."""
        return SYSTEM_UNITS + TASK_UNITS + self.turns - 1

    @property
    def context_needed(self) -> int:
        return self.units * self.unit + self.turns * (self.tokens + _FRAMING_TOKENS_A_TURN)

    def among_helpers(self, helpers: int = 4) -> "AgentShape":
        """Makes this one long conversation, with helpers between its turns that could push it out."""
        return replace(self, agents=1, order="in-turn", helpers=helpers, titles=True)


@dataclass
class ScriptedChat:
    system: str
    questions: list[str]
    replies: list[Generation] = field(default_factory=list)

    def messages(self, turn: int) -> list[Json]:
        """Gives the request of one turn, counted from 0. The model's real answers go back to it."""
        messages = [{"role": "system", "content": self.system}]
        for question, reply in zip(self.questions[:turn], self.replies[:turn], strict=True):
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": reply.text if reply.text.strip() else "Done."})
        return [*messages, {"role": "user", "content": self.questions[turn]}]


@dataclass(frozen=True)
class ScriptedAgent:
    conversation: ScriptedChat
    side_chats: list[list[ScriptedChat]]
    """For each turn, the helpers and title requests that follow it."""


def write_agents(shape: AgentShape, writer: PromptWriter, rng: random.Random) -> list[ScriptedAgent]:
    def text(units: float) -> str:
        """The number in front makes each text differ from every other within its first tokens."""
        return f"{rng.randrange(1000, 10000)}.{writer.fill(rng, round(units * shape.unit) - 5)}"

    system = text(SYSTEM_UNITS)
    agents = []
    for _ in range(shape.agents):
        questions = [text(TASK_UNITS), *(text(1) for _ in range(shape.turns - 1))]
        side_chats: list[list[ScriptedChat]] = [[] for _ in questions]
        if shape.titles:
            start_of_task = questions[0][: len(questions[0]) // TASK_UNITS]
            side_chats[0].append(ScriptedChat(_TITLE_SYSTEM, [start_of_task]))
        for between_turns in side_chats[:-1]:
            between_turns += [ScriptedChat(system, [text(1), text(0.25)]) for _ in range(shape.helpers)]
        agents.append(ScriptedAgent(ScriptedChat(system, questions), side_chats))
    return agents
