"""Images, sounds and files that the model cannot read. Left in a conversation, one would fail every later turn."""

from typing import Any

import xxhash

from onebit.gateway.apis.messages import INSTRUCTION, RESULT, USER, role_of, text_part
from onebit.gateway.apis.request_editor import RequestEditor, changed_at, map_list, type_of
from onebit.gateway.errors import ApiError
from onebit.runtime.engine import Engine
from onebit.wire import dumps

_MEDIUM_OF_PART = {
    "image_url": "image",
    "input_audio": "audio",
    "input_video": "video",
    "video_url": "video",
    "file": "file",
}
_PLURALS = {"image": "images", "audio": "audio", "video": "video", "file": "files"}
_IN_ANY_CHAT_SERVER = frozenset(("image", "audio", "video"))
"""What is left to an engine that does not say. Few take a file, and the client did not send one in this form."""
_MOST_REMEMBERED = 4096


async def _can_decode(engine: Engine, part: Any) -> bool:
    """Only the engine knows its decoders. It is asked once for each part, unless the part is an address."""
    encoded = dumps(part)
    digest, known = xxhash.xxh3_128_digest(encoded), engine.decodable_media
    if digest not in known or b'"http' in encoded:
        async with engine.counting:
            can = await engine.kind.can_decode(engine, part)
        if len(known) >= _MOST_REMEMBERED:
            del known[next(iter(known))]
        known[digest] = can
    return known[digest]


async def replace_unreadable(editor: RequestEditor, engine: Engine) -> None:
    """Puts a note in the place of each. One in the user's unanswered message is refused: the question is about it."""
    taken, messages = engine.capabilities.media, editor.list_at("messages")
    if taken is None and editor.is_translated:
        taken = _IN_ANY_CHAT_SERVER
    found = [
        (message, part)
        for message in messages
        if isinstance(message, dict) and isinstance(message.get("content"), list)
        for part in message["content"]
        if type_of(part) in _MEDIUM_OF_PART
    ]
    if taken is None or not found:
        return
    # What comes straight after a result is the tool's: agents put the image or the file that it gave there.
    roles = [(role_of(each), each) for each in messages if role_of(each) is not INSTRUCTION][-2:]
    is_question = roles and roles[-1][0] is USER and roles[0][0] is not RESULT
    unanswered = roles[-1][1] if is_question else None
    notes = {}
    for message, part in found:
        medium = _MEDIUM_OF_PART[part["type"]]
        if medium in taken:
            if message is unanswered or await _can_decode(engine, part):
                continue
            why = "it is damaged, or cannot be fetched"
        elif message is unanswered:
            fix = "Send its text." if medium == "file" else "Serve a model with a projector (--mmproj)."
            raise ApiError(400, f"This model cannot read {_PLURALS[medium]}. {fix}")
        else:
            why = f"this model cannot read {_PLURALS[medium]}"
        editor.note(f"{medium}-replaced")
        notes[id(part)] = text_part(f"[{medium} left out: {why}]")

    def with_notes(parts: Any) -> Any:
        return map_list(parts, lambda part: notes.get(id(part), part))

    editor.map("messages", lambda message: changed_at(message, "content", with_notes))
