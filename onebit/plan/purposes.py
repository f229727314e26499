"""What a model is served for, and the context that this needs."""

from onebit.config.schema import Settings
from onebit.models.facts import ModelFacts

AUDIO_PURPOSES = ("transcription", "speech")
CONVERSING_PURPOSES = ("general", "agent", "chat")
AGENT_CONTEXT = 32768
"""With less, a coding agent's own instructions and tools leave it little room to work in."""
LEAST_CONTEXT = 2048
NEEDED_CONTEXT = {
    "general": AGENT_CONTEXT,
    "agent": 49152,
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
