"""What Ollama keeps beside a model's weights: a system prompt, opening messages and parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onebit.errors import UsageError
from onebit.wire import json_or_text

SAMPLING_OPTIONS = """num_predict num_keep temperature top_k top_p min_p typical_p seed stop repeat_penalty
repeat_last_n presence_penalty frequency_penalty mirostat mirostat_tau mirostat_eta""".split()
"""Those of Ollama's options that belong to a request. The rest are for loading."""
_CHAT_NAMES = {"num_predict": "max_tokens", "num_keep": "n_keep"}
_LARGEST_LAYER = 1 << 20


def as_chat_fields(options: Mapping[str, Any], context: int) -> dict[str, Any]:
    """Ollama has two negative numbers for no limit, and one for the whole context, which the engine refuses."""
    fields = {_CHAT_NAMES.get(key, key): value for key, value in options.items()}
    if isinstance(limit := fields.get("max_tokens"), int | float) and limit < 0:
        fields["max_tokens"] = -1
    if fields.get("repeat_last_n") == -1:
        fields["repeat_last_n"] = context
    return fields


@dataclass(frozen=True)
class Modelfile:
    system: str = ""
    messages: list[Any] = field(default_factory=list)
    options: Mapping[str, Any] = field(default_factory=dict)

    def opening(self, first_role: object) -> list[Any]:
        """What comes before a client's messages. As in Ollama, its own system prompt replaces this one."""
        is_wanted = self.system and first_role not in ("system", "developer")
        return [{"role": "system", "content": self.system}, *self.messages] if is_wanted else self.messages


def read_modelfile(name: str, layers: Mapping[str, Path]) -> Modelfile | None:
    """Takes a manifest's layers. None if they hold no such thing."""
    hint = f"Run `ollama pull {name}`, or create it again."
    try:
        found = {key: layers[key] for key in ("system", "messages", "params") if key in layers}
        if any(path.stat().st_size > _LARGEST_LAYER for path in found.values()):
            raise UsageError(f"A part of the Modelfile of {name} is over the limit of 1 MiB.", hint)
        data = {key: path.read_bytes() for key, path in found.items()}
    except OSError as error:
        raise UsageError(f"The Modelfile of {name} cannot be read: {error.strerror}.", hint) from None
    messages, options = json_or_text(data.get("messages", b"[]")), json_or_text(data.get("params", b"{}"))
    if not (isinstance(messages, list) and isinstance(options, dict)):
        raise UsageError(f"The Modelfile of {name} is damaged.", hint)
    return Modelfile(data.get("system", b"").decode(errors="replace"), messages, options) if data else None
