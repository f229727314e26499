"""What one running engine can do, and what its chat template does. Both are learned by asking it."""

from dataclasses import dataclass

from onebit.engines.slots import SlotApi


@dataclass(frozen=True)
class Capabilities:
    """Learned once, at warm-up, by the kind's `learn_capabilities`. The defaults are those of a plain chat server."""

    reports_progress: bool = False
    """Whether it tells how far its slots have come. If not, it is judged by its streams."""
    slots: SlotApi | None = None
    """Set where a request can be given a slot. Whether slots are also saved is the plan's choice."""
    routes_ignoring_slot: tuple[str, ...] = ()
    """The routes on which it chooses the slot itself, whatever the request says."""
    ignores_extra_params: bool = False
    """Whether it drops this field of a Responses or Messages request, as older llama-servers do."""
    renders_template: bool = False
    """Whether it shows what its chat template makes of a conversation."""
    media: frozenset[str] | None = None
    """Which of image, audio and video the model takes. None if that is not known."""
    has_page: bool = False
    """Whether it has a web page of its own at `/`."""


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
