"""Transcription and speech models: whether the route answers as it should. No check can judge the sound."""

import httpx

from onebit.engines import audio
from onebit.verify.client import Client, ServerError
from onebit.verify.results import Check
from onebit.wire import error_message, json_object, json_or_text

_LEAST_SOUND_BYTES = 1000


def check_route(client: Client, mode: str) -> Check:
    """Raises ServerError unless it does."""
    route, named = audio.ROUTES[mode], {"model": client.model} if client.model else {}
    try:
        if mode == "speech":
            answer = client.http.post(route, json=named | {"input": "Hello there.", "voice": "alloy"})
        else:
            answer = client.http.post(route, data=named, files={"file": ("silence.wav", audio.silence())})
    except httpx.HTTPError as error:
        raise ServerError(f"{route} did not answer: {error}") from None
    if answer.is_error:
        raise ServerError(
            f"{route} answered {answer.status_code}: {error_message(json_or_text(answer.content))}"
        )
    if mode == "speech" and len(answer.content) >= _LEAST_SOUND_BYTES:
        return Check("pass", f"Two words became {len(answer.content):,} bytes of sound. Listen to judge it.")
    if mode == "transcription" and "text" in (json_object(answer.content) or {}):
        return Check("pass", "A recording got a transcript. Try your own speech to judge it.")
    raise ServerError(f"{route} answered without {'sound' if mode == 'speech' else 'a text'}.")
