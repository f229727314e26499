"""What one running engine can do, and what its chat template does. Both are learned by asking it."""

from dataclasses import dataclass
from enum import StrEnum

from onebit.engines.slots import SlotApi

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
"""The levels of reasoning that the APIs name, from the lowest."""


class Patch(StrEnum):
    """What onebit's patches give an engine. Each value is the key by which its /props says so."""

    DECODES_ACROSS_GAPS = "decodes_across_gaps"
    PACES_PROMPTS = "max_pause"
    ADAPTS_DRAFTS = "spec_adaptive"


@dataclass(frozen=True)
class Capabilities:
    """Learned once, at warm-up, by the kind's `learn_capabilities`. The defaults are those of a plain chat server."""

    reports_progress: bool = False
    """Whether it tells how far its slots have come. If not, it is judged by its streams."""
    slots: SlotApi | None = None
    """Set where a request can be given a slot. Whether slots are also saved is the plan's choice."""
    is_llama_server: bool = False
    """Whether it reads a request as llama-server does: that program's own fields, and not all of OpenAI's."""
    infill_layout: str | None = None
    """The prompt that has the model fill in the middle, to format with `prefix` and `suffix`. None if it cannot."""
    renders_template: bool = False
    """Whether it shows what its chat template makes of a conversation."""
    media: frozenset[str] | None = None
    """Which of image, audio and video the model takes. None if that is not known."""
    voices: tuple[str, ...] | None = None
    """Those that a speech model has, if it says."""
    has_page: bool = False
    """Whether it has a web page of its own at `/`."""
    patches: frozenset[Patch] = frozenset()
    """Those that are in force."""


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
    no_user_first: bool = True
    """A conversation that the assistant begins, or in which the user has no turn."""
    names: bool = True
    """The name of a message's writer."""
    several_parts: bool = True
    """Every text part of a message that has more than one, and not run together."""
    tools: bool = True
    tools_beside_parts: bool = True
    """The tools, when the user's message is a list of parts instead of a text."""
    parallel_calls: bool = True
    text_beside_calls: bool = True
    text_beside_reasoned_calls: bool = True
    """The same, in a turn that also has reasoning."""
    text_beside_reasoning: bool = True
    """The text of an answer that has reasoning."""
    call_after_answer: bool = True
    """A call straight after another turn of the assistant's."""
    results: bool = True
    """Earlier calls, and their results."""
    any_call_id: bool = True
    """False where an id must be nine letters and digits."""
    any_arguments: bool = True
    """False where those of an earlier call must be JSON."""
    tool_references: bool = False
    """A tool's definition, where a result only names it, as a search for tools does."""
    message_before_result: bool = True
    """A message between a call and its result, and the result too."""
    user_after_result: bool = True
    reasoning_outlasts_user: bool = True
    """False where a user message takes the reasoning before it out of the prompt, and so out of the cache."""
    efforts: tuple[str, ...] = EFFORTS
    """The levels that it takes. Empty if it reads none."""
    effort_field: bool = True
    """False where the engine gives it an effort only from among its arguments, as older ones do."""
