"""What a model is served for, and the context that this needs."""

import math
from dataclasses import dataclass

from onebit.config.schema import Settings
from onebit.models.facts import ModelFacts

AUDIO_PURPOSES = ("transcription", "speech")
CONVERSING_PURPOSES = ("general", "agent", "chat")
ROOM_TO_WORK = 16_000
"""Tokens of files and conversation that a coding agent should hold before it first summarises."""


@dataclass(frozen=True)
class AgentNeed:
    first_request: int
    """The real client's first prompt on a terminal, in a tiny project, rounded up to a thousand tokens."""
    reserve: int = 0
    """What it keeps free besides the answer's share."""

    @property
    def context(self) -> int:
        """With an eighth for the answer, rounded up to a multiple of 8k."""
        return math.ceil((self.first_request + self.reserve + ROOM_TO_WORK) * 8 / 7 / 8192) * 8192


AGENT_NEEDS = {
    "claude": AgentNeed(14_000, reserve=13_000),
    "codex": AgentNeed(11_000, reserve=7_500),
    "opencode": AgentNeed(8_000),
    "pi": AgentNeed(2_000, reserve=16_384),
    "qwen": AgentNeed(18_000, reserve=7_500),
    "aider": AgentNeed(1_000),
}
LARGEST_AGENT_CONTEXT = max(need.context for need in AGENT_NEEDS.values())
"""Enough for every agent."""
AGENT_CONTEXT = min(need.context for name, need in AGENT_NEEDS.items() if name != "aider")
"""With less, no agent that calls tools has room to work."""
LEAST_CONTEXT = 2048
NEEDED_CONTEXT = {
    "general": AGENT_CONTEXT,
    "agent": LARGEST_AGENT_CONTEXT,
    "chat": 16384,
    "editor": 8192,
    "embedding": LEAST_CONTEXT,
    "reranking": LEAST_CONTEXT,
    "transcription": 4096,
    "speech": 4096,
}
"""By purpose, what a slot keeps when memory is shared."""
_PROJECTOR_KEYS = {"transcription": "clip.has_audio_encoder", "speech": "clip.has_gen_audio_encoder"}


def has_projector_for(purpose: str, projector: ModelFacts | None) -> bool:
    return bool(projector and projector.metadata.get(_PROJECTOR_KEYS.get(purpose, "")))


def mode_of(settings: Settings, model: ModelFacts, projector: ModelFacts | None = None) -> str:
    """Which of the engine's routes the model is started for."""
    model.check_servable()
    if settings.reranking or settings.embedding:
        return "reranking" if settings.reranking else "embedding"
    if settings.purpose:
        return "chat" if settings.purpose in ("agent", "chat", "editor") else settings.purpose
    if has_projector_for("speech", projector) and not model.has_template:
        return "speech"
    if has_projector_for("transcription", projector) and model.is_named("asr", "transcribe", "transcription"):
        return "transcription"
    is_turned_off = {"embedding": settings.embedding, "reranking": settings.reranking}.get(
        model.role
    ) is False
    return "chat" if is_turned_off else model.role


def chat_purpose(settings: Settings, model: ModelFacts) -> str:
    """`general` for a chat model of which nobody has said more."""
    return settings.purpose or ("editor" if model.is_for_editors else "general")
