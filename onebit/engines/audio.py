"""What every kind of engine needs to transcribe and to speak."""

import io
import wave
from typing import Any

from onebit.engines.running import EngineRequest, RunningEngine, Upload
from onebit.wire import dumps

ROUTES = {"transcription": "/v1/audio/transcriptions", "speech": "/v1/audio/speech"}
_SAMPLE_RATE = 16000
# The fewest that one second of sound takes: as a telephone's WAV, as a low-rate Opus, and as text.
_WAV_BYTES, _COMPRESSED_BYTES, _TEXT_BYTES = 8000, 1500, 8
_WAV_WITHIN_BYTES = 4096


def purpose_of(request: EngineRequest) -> str | None:
    if request.route.endswith(("/audio/speech", "/tts")):
        return "speech"
    return "transcription" if request.route.endswith("/audio/transcriptions") else None


def longest_sound(request: EngineRequest) -> float:
    """The seconds of sound that a request holds or asks for, at most."""
    if purpose_of(request) == "speech":
        text = request.document.get("input")
        return len(dumps(text) if text else request.body) / _TEXT_BYTES
    return len(request.body) / (
        _WAV_BYTES if b"WAVEfmt " in request.body[:_WAV_WITHIN_BYTES] else _COMPRESSED_BYTES
    )


def silence() -> bytes:
    with io.BytesIO() as file:
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, _SAMPLE_RATE, 0, "NONE", ""))
            sound.writeframes(bytes(3 * _SAMPLE_RATE))
        return file.getvalue()


async def try_request(engine: RunningEngine, fields: dict[str, Any], timeout: float) -> tuple[int, Any]:
    """Has a moment of silence transcribed, or one word spoken."""
    route = ROUTES[engine.plan.mode]
    if engine.plan.mode == "transcription":
        return await engine.call(route, Upload("silence.wav", silence(), fields), timeout=timeout)
    status, answer = await engine.call(route, {"input": "Hello.", **fields}, timeout=timeout)
    # Some must be given a voice, and only the client knows one. The refusal shows that the model is there.
    return (200, None) if status in (400, 422) else (status, answer)
