"""OpenAI's speech."""

from onebit.gateway.apis.base import EngineApi
from onebit.gateway.apis.request_editor import RequestEditor
from onebit.runtime.engine import Engine

_OPENAI_VOICES = "alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse".split()


class Speech(EngineApi):
    async def adapt(self, editor: RequestEditor, engine: Engine) -> None:
        """Clients must name a voice, and many know only OpenAI's. The model then speaks with its first."""
        voice, voices = editor.document.get("voice"), engine.capabilities.voices
        if editor.repairs and voices is not None and voice in _OPENAI_VOICES and voice not in voices:
            editor.remove("voice")
            editor.note("default-voice")


SPEECH = Speech()
