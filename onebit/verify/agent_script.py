"""Scripted conversations of coding agents. All their text is written before anything is timed."""

import random
from dataclasses import dataclass, field, replace

from onebit.engines.generation import Generation
from onebit.verify.workloads import PromptWriter
from onebit.wire import Json

SYSTEM_UNITS = 12
TASK_UNITS = 4
_TITLE_SYSTEM = "Give the user's task a title of at most five words."
_PERSON_SYSTEM = "You are a helpful assistant."
_QUESTION_TOKENS = 25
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
    tool_seconds: float = 0.0
    """Between two turns, an agent spends up to this long in its tools."""
    has_person: bool = False
    """Whether someone chats beside the agents, in twice as many turns, with half the answers and pauses."""

    @property
    def label(self) -> str:
        words = ["1 agent" if self.agents == 1 else f"{self.agents} agents {self.order.replace('-', ' ')}"]
        if self.helpers:
            words.append(f"{self.helpers} {'helper' if self.helpers == 1 else 'helpers'} a turn")
        if self.titles:
            words.append("titles")
        if self.has_person:
            words.append("a chat")
        return ", ".join(words)

    @property
    def units(self) -> int:
        """The length of an agent's last prompt."""
        return SYSTEM_UNITS + TASK_UNITS + self.turns - 1

    @property
    def context_needed(self) -> int:
        of_person = 2 * self.turns * (_QUESTION_TOKENS + _FRAMING_TOKENS_A_TURN) if self.has_person else 0
        of_agent = self.units * self.unit + self.turns * _FRAMING_TOKENS_A_TURN
        return max(of_agent, of_person) + self.turns * self.tokens

    def among_helpers(self, helpers: int = 4) -> "AgentShape":
        """Makes this one long conversation, with helpers between its turns that could push it out."""
        return replace(self, agents=1, order="in-turn", helpers=helpers, titles=True)

    def shared(self) -> "AgentShape":
        """Makes this a machine in ordinary use: agents that run tools, beside a person who chats."""
        return replace(self, order="at-once", tool_seconds=4.0, has_person=True)


@dataclass
class ScriptedChat:
    system: str
    questions: list[str]
    tokens: int = AgentShape.tokens
    """The length of each answer."""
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
    pauses: list[float]
    """For each turn, the seconds before it."""


def write_agents(shape: AgentShape, writer: PromptWriter, rng: random.Random) -> list[ScriptedAgent]:
    """The person, if there is one, comes last."""

    def text(units: float) -> str:
        """The number in front makes each text differ from every other within its first tokens."""
        return f"{rng.randrange(1000, 10000)}.{writer.fill(rng, round(units * shape.unit) - 5)}"

    def pauses(turns: int, longest: float) -> list[float]:
        return [rng.uniform(0, longest) if longest and turn else 0 for turn in range(turns)]

    system, tokens = text(SYSTEM_UNITS), shape.tokens
    agents = []
    for _ in range(shape.agents):
        questions = [text(TASK_UNITS), *(text(1) for _ in range(shape.turns - 1))]
        side_chats: list[list[ScriptedChat]] = [[] for _ in questions]
        if shape.titles:
            start_of_task = questions[0][: len(questions[0]) // TASK_UNITS]
            side_chats[0].append(ScriptedChat(_TITLE_SYSTEM, [start_of_task], tokens))
        for between_turns in side_chats[:-1]:
            between_turns += [
                ScriptedChat(system, [text(1), text(0.25)], tokens) for _ in range(shape.helpers)
            ]
        conversation = ScriptedChat(system, questions, tokens)
        agents.append(ScriptedAgent(conversation, side_chats, pauses(shape.turns, shape.tool_seconds)))
    if shape.has_person:
        questions = [text(min(_QUESTION_TOKENS / shape.unit, 0.5)) for _ in range(2 * shape.turns)]
        chat = ScriptedChat(_PERSON_SYSTEM, questions, max(tokens // 2, 1))
        waits = [shape.tool_seconds / 8, *pauses(len(questions), shape.tool_seconds / 2)[1:]]
        agents.append(ScriptedAgent(chat, [[] for _ in questions], waits))
    return agents
