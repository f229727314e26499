"""Slots that the first release kept, which have no record of whose they are."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from onebit.gateway.dialects.conversation import Conversation
from onebit.gateway.scheduler.fingerprint import Fingerprint
from onebit.gateway.scheduler.parked import Parked
from onebit.gateway.scheduler.state import Cached
from onebit.kinds.slots import SlotAbility
from onebit.runtime.engine import Engine

_SAMPLE_CHARACTERS = 400
_TELLING_CHARACTERS = 40
_SAMPLED_TURNS = 4


def _text_of(turn: Any) -> str:
    """A piece of a turn that any template renders as it is."""
    if isinstance(turn, str):  # A raw prompt, which grows at its end.
        return turn[:_SAMPLE_CHARACTERS].strip()
    text = turn.get("content") if isinstance(turn, dict) else None
    if isinstance(text, list) and text and isinstance(text[-1], dict):
        text = text[-1].get("text")
    return text.strip()[-_SAMPLE_CHARACTERS:] if isinstance(text, str) else ""


class UnclaimedSlots:
    def __init__(self, parked: Parked) -> None:
        self._parked = parked
        self._texts: dict[Path, tuple[str, int] | None] = dict.fromkeys(
            parked.kept.without_record() if parked.kept else ()
        )

    def __bool__(self) -> bool:
        return bool(self._texts)

    async def claim(
        self, ability: SlotAbility, engine: Engine, conversation: Conversation, content: Fingerprint
    ) -> None:
        """Parks the file that holds an early turn of this conversation. A wrong guess costs only time."""
        samples = map(_text_of, conversation.turns[:_SAMPLED_TURNS])
        words = next((each for each in samples if len(each) >= _TELLING_CHARACTERS), None)
        if not words or any(each.content.opening == content.opening for each in self._parked.files):
            return
        for path, known in list(self._texts.items()):
            text, tokens = known or await ability.text_of(engine, path)
            if path not in self._texts:
                continue
            self._texts[path] = (text, tokens)
            if words in text:
                del self._texts[path]
                with suppress(OSError):
                    await self._parked.adopt(path, Cached(content, tokens, used_at=time.monotonic()))
                return
