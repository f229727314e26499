"""What a loaded chat template does with each shape of conversation."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from onebit.plan.values import Plan

if TYPE_CHECKING:
    from onebit.engines.base import RunningEngine


@dataclass(frozen=True)
class Template:
    """Each switch says that such a thing reaches the prompt. The defaults need no request to be adapted.

    An instruction is a message whose role is `system` or `developer`.
    """

    first_instruction: bool = True
    developer_role: bool = True
    several_instructions: bool = True
    """More than one before the first turn."""
    late_instructions: bool = True
    """One after the first turn, and in its place rather than moved to the top."""
    user_text: bool = True
    repeated_users: bool = True
    """Two user messages in a row."""
    several_parts: bool = True
    """Every text part of a message that has more than one."""
    tools: bool = True
    tools_beside_parts: bool = True
    """The tools, when the user's message is a list of parts instead of a text."""
    calls: bool = True
    parallel_calls: bool = True
    results: bool = True
    any_call_id: bool = True
    """False where an id must be nine letters and digits."""
    any_arguments: bool = True
    """False where those of an earlier call must be JSON."""
    tool_references: bool = True
    """A tool's definition, where a result only names it, as a search for tools does."""
    message_before_result: bool = True
    """A message between a call and its result, and the result too."""
    user_after_result: bool = True
    reasoning_outlasts_user: bool = True
    """False where a user message takes the reasoning before it out of the prompt, and so out of the cache."""
    extra_params: bool = True
    """Whether the engine reads this field of a Responses or Messages request. Older builds do not."""
    media: frozenset[str] | None = None
    """Which of image, audio and video the model takes. None if that is not known."""


class TemplateAbility(Protocol):
    async def learn(self, engine: "RunningEngine") -> Template:
        """Asks the engine, without using a slot. Raises NoAnswerError."""

    def source(self, plan: Plan) -> str:
        """The text of the template that the plan will load, as far as its files tell."""
