"""Reading the conversation out of a request, in each API that the engine speaks."""

from typing import Any, NamedTuple

# Besides the messages, these decide what a prompt starts with, or what the model computes from it.
_START_FIELDS = (
    "lora",
    "chat_template_kwargs",
    "reasoning_effort",
    "reasoning",
    "output_config",
    "tools",
    "instructions",
    "system",
)
_INSTRUCTING_ROLES = ("system", "developer")


class Conversation(NamedTuple):
    """A request's own JSON values, in the order in which the model reads them."""

    start: list[Any]
    """Tools and the system prompt, which many conversations may share."""
    turns: list[Any]
    key: str
    """The request's field that holds the turns."""
    instructions: int = 0
    """How many of that field's messages belong to the start."""

    def start_alone(self, document: dict[str, Any]) -> dict[str, Any]:
        """The request with the shortest possible turn in place of its own."""
        opening = document[self.key][: self.instructions] if self.instructions else []
        return document | {self.key: [*opening, {"role": "user", "content": "."}]}


def read_conversation(path: str, document: dict[str, Any]) -> Conversation | None:
    """None for a request that is not one prompt, such as a batch of them."""
    key = "input" if "/responses" in path else "messages" if "messages" in document else "prompt"
    value = document.get(key)
    if key == "prompt":
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str | list):
            (value,) = value
        is_tokens = isinstance(value, list) and bool(value) and isinstance(value[0], int)
        return Conversation([], [value], key) if isinstance(value, str) or is_tokens else None
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    if not isinstance(value, list):
        return None
    count = 0
    while count < len(value) and isinstance(value[count], dict):
        if value[count].get("role") not in _INSTRUCTING_ROLES:
            break
        count += 1
    fields = [document[name] for name in _START_FIELDS if document.get(name)]
    return Conversation([*fields, *value[:count]], value[count:], key, count)
