"""Knowing a conversation by its content, without keeping any of its text."""

import hashlib
import zlib
from bisect import bisect_left, bisect_right
from typing import Any, NamedTuple

from onebit.engines.running import prompts_in
from onebit.wire import dumps

# Besides the messages, these decide what a prompt starts with, or what the model computes from it.
_PREFIX_FIELDS = ("lora", "chat_template_kwargs", "reasoning_effort", "tools")
_BEFORE_THE_PROMPT = ("input_extra", "input_prefix")
"""Of /infill."""
_MEDIA_TYPES = ("image_url", "input_audio", "input_video", "video_url")
_MEDIA_BYTES = 1024
"""An image or a sound counts as this much text, since its tokens do not grow with its file."""
_INSTRUCTING_ROLES = ("system", "developer")
_LEAST_BLOCK_BYTES = 256
_MARK_BYTES = 8


class Conversation(NamedTuple):
    """A request's own JSON values, in the order in which the model reads them."""

    prefix: list[Any]
    """Tools and the system prompt, which many conversations may share."""
    turns: list[Any]
    key: str
    """The request's field that holds the turns: `messages` or `prompt`."""
    instructions: int = 0
    """How many of that field's messages belong to the prefix."""

    def prefix_alone(self, document: dict[str, Any]) -> dict[str, Any]:
        """The request with the shortest possible turn in place of its own."""
        opening = document[self.key][: self.instructions] if self.instructions else []
        return document | {self.key: [*opening, {"role": "user", "content": "."}]}


def read_conversation(document: dict[str, Any], is_chat: bool) -> Conversation | None:
    """None for a request that is not one prompt, such as a batch of them."""
    if not is_chat:
        prompts = prompts_in(document)
        parts = [each for each in (*map(document.get, _BEFORE_THE_PROMPT), *prompts) if each is not None]
        return (
            Conversation([], [parts[0] if len(parts) == 1 else parts], "prompt")
            if parts and len(prompts) == 1
            else None
        )
    key, value = "messages", document.get("messages")
    if not isinstance(value, list):
        return None
    count = 0
    while count < len(value) and isinstance(value[count], dict):
        if value[count].get("role") not in _INSTRUCTING_ROLES:
            break
        count += 1
    fields = [document[name] for name in _PREFIX_FIELDS if document.get(name)]
    return Conversation([*fields, *value[:count]], value[count:], key, count)


class Fingerprint(NamedTuple):
    """Digests of ever longer beginnings of a conversation. Equal marks mean equal text up to there."""

    marks: tuple[bytes, ...] = ()
    offsets: tuple[int, ...] = ()
    """For each mark, how many bytes it covers."""
    prefix_marks: int = 0
    """How many marks cover the tools and the system prompt."""
    turn_marks: tuple[int, ...] = ()
    """For each turn, how many marks there are up to its end."""
    opening: bytes = b""
    """A checksum of the first turn alone, which stays when the system prompt changes."""

    @property
    def size(self) -> int:
        return self.bytes_in(len(self.marks))

    @property
    def prefix_size(self) -> int:
        return self.bytes_in(self.prefix_marks)

    @property
    def turns(self) -> int:
        return len(self.turn_marks)

    @property
    def name(self) -> str | None:
        """A short name, which stays as the conversation grows."""
        count = self.turn_marks[0] if self.turn_marks else len(self.marks)
        return self.marks[count - 1][:3].hex() if count else None

    def bytes_in(self, marks: int) -> int:
        return self.offsets[marks - 1] if marks else 0

    def turns_in(self, marks: int) -> int:
        """How many whole turns lie within the first `marks` marks."""
        return bisect_right(self.turn_marks, marks)

    def shared_marks(self, other: "Fingerprint") -> int:
        if not self.marks or not other.marks or self.marks[0] != other.marks[0]:
            return 0
        both = range(min(len(self.marks), len(other.marks)))
        return bisect_left(both, True, key=lambda at: self.marks[at] != other.marks[at])

    def extends(self, other: "Fingerprint") -> bool:
        """Whether it begins with all of the other."""
        count = len(other.marks)
        return 0 < count <= len(self.marks) and self.marks[count - 1] == other.marks[-1]

    def prefix(self) -> "Fingerprint":
        count = self.prefix_marks
        return Fingerprint(self.marks[:count], self.offsets[:count], count)

    def to_json(self) -> dict[str, Any]:
        return {
            "marks": [mark.hex() for mark in self.marks],
            "offsets": self.offsets,
            "start_marks": self.prefix_marks,
            "turn_marks": self.turn_marks,
            "opening": self.opening.hex(),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Fingerprint":
        """Raises KeyError, TypeError or ValueError for what `to_json` did not write."""
        marks, offsets = tuple(map(bytes.fromhex, stored["marks"])), tuple(map(int, stored["offsets"]))
        prefix_marks, turn_marks = int(stored["start_marks"]), tuple(map(int, stored["turn_marks"]))
        counts_fit = all(0 <= count <= len(marks) for count in (prefix_marks, *turn_marks))
        if len(marks) != len(offsets) or not counts_fit or min(offsets) <= 0:
            raise ValueError("The marks and their counts disagree.")
        return cls(marks, offsets, prefix_marks, turn_marks, bytes.fromhex(stored["opening"]))


UNKNOWN = Fingerprint()
UNREADABLE = Fingerprint((b"restored",), (1,), turn_marks=(1,))
"""Stands for what a client has put into a slot from a file of its own. No request begins like it."""


def _as_the_model_reads(blocks: list[Any]) -> Any:
    """Agents move `cache_control` from turn to turn, and turn a text into a list of one block to carry it.

    An image or a sound becomes its digest.
    """
    plain = list(blocks)
    for at, block in enumerate(blocks):
        if isinstance(block, dict) and "cache_control" in block:
            plain[at] = block = {key: value for key, value in block.items() if key != "cache_control"}
        if isinstance(block, dict) and block.get("type") in _MEDIA_TYPES:
            plain[at] = hashlib.sha256(dumps(block)).hexdigest().ljust(_MEDIA_BYTES)
    if len(plain) == 1 and isinstance(plain[0], dict) and plain[0].get("type") == "text":
        return plain[0].get("text")
    return plain


def _encoded(part: Any) -> bytes:
    try:
        if isinstance(part, list):
            part = _as_the_model_reads(part)
        elif isinstance(part, dict) and isinstance(part.get("content"), list):
            part = part | {"content": _as_the_model_reads(part["content"])}
        return dumps(part)
    except RecursionError:  # Such messages all look alike, which costs only time.
        return b"?"


def fingerprint(conversation: Conversation, key_id: str = "") -> Fingerprint:
    """Marks the end of each message, and points within a long one, since two may begin alike.

    The same text under two keys has nothing in common, so neither ever finds the other's cache.
    """
    salt = f"{key_id}\0".encode()
    digest, size = hashlib.sha256(salt), 0
    marks: list[bytes] = []
    offsets: list[int] = []

    def add(data: bytes, mark_end: bool = True) -> None:
        nonlocal size
        at = 0
        while at < len(data):
            # Blocks grow with the offset, so that the marks of a text are few however long it is.
            block = max(_LEAST_BLOCK_BYTES, size // 16)
            piece = data[at : at + block]
            if len(piece) < block and not mark_end and marks:
                return
            digest.update(piece)
            at, size = at + block, size + len(piece)
            marks.append(digest.digest()[:_MARK_BYTES])
            offsets.append(size)

    for part in conversation.prefix:
        add(_encoded(part))
    prefix_marks, turn_marks, opening = len(marks), [], b""
    for turn in conversation.turns:
        data = _encoded(turn)
        # A raw prompt grows at its end, so its last piece will not be seen again as it is.
        add(data, mark_end=conversation.key != "prompt")
        turn_marks.append(len(marks))
        opening = opening or zlib.crc32(data, zlib.crc32(salt)).to_bytes(4)
    return Fingerprint(tuple(marks), tuple(offsets), prefix_marks, tuple(turn_marks), opening)
