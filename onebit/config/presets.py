"""The `presets` setting: further names for one loaded model, each with request fields of its own."""

import math
import re
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any

from onebit.config import values
from onebit.config.types import Raw, ValueType
from onebit.config.values import Quoted
from onebit.errors import UsageError, did_you_mean

Presets = Mapping[str, Mapping[str, Mapping[str, Any]]]
"""By name, the `defaults` and the `force` of each. Their fields are named as in the chat API."""

TEMPLATE_ARGUMENTS = "chat_template_kwargs"
_MAX_VALUES = 10_000
_MAX_DEPTH = 16
_PARTS = ("defaults", "force")
_NUMBER = re.compile(r"[+-]?(\d{1,19}(\.\d*)?|\.\d+)(e[+-]?\d{1,2})?", re.ASCII | re.IGNORECASE)
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SYNONYMS = {
    **dict.fromkeys(("n_predict", "num_predict", "max_completion_tokens", "max_output_tokens"), "max_tokens"),
    "stop_sequences": "stop",
    "temp": "temperature",
    "thinking_budget_tokens": "reasoning_budget_tokens",
}
_THINKING_SWITCHES = ("enable_thinking", "think")
_CLIENT_ONLY_FIELDS = (
    "model messages input prompt stream tools system instructions extra_params n n_cmpl id_slot".split()
)


def _number(text: str) -> float:
    if not _NUMBER.fullmatch(text := text.strip()) or not math.isfinite(float(text)):
        raise ValueError("a number, such as 0.7")
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def _whole_number(text: str) -> int:
    return -1 if text.strip() == "-1" else values.count(text, 0, 2**32 - 1)


def _effort(text: str) -> str:
    return "none" if values.is_off(text) else text.strip().lower()


_READERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("temperature", "top_p", "min_p", "typical_p"), _number),
    **dict.fromkeys(("repeat_penalty", "presence_penalty", "frequency_penalty"), _number),
    **dict.fromkeys(
        ("max_tokens", "top_k", "seed", "repeat_last_n", "reasoning_budget_tokens"), _whole_number
    ),
    **dict.fromkeys(("grammar", "reasoning_budget_message"), str),
    "enable_thinking": values.truth,
    "reasoning_effort": _effort,
}
KNOWN_FIELDS = frozenset(
    """adaptive_decay adaptive_target add_generation_prompt backend_sampling cache_prompt chat_template_kwargs
    continue_final_message dry_allowed_length dry_base dry_multiplier dry_penalty_last_n dry_sequence_breakers
    dynatemp_exponent dynatemp_range echo grammar_lazy grammar_triggers ignore_eos json_schema logit_bias logprobs
    lora metadata min_keep mirostat mirostat_eta mirostat_tau n_cache_reuse n_discard n_indent n_keep n_probs
    parallel_tool_calls post_sampling_probs preserved_tokens reasoning reasoning_budget_end_tag
    reasoning_budget_end_tags reasoning_budget_start_tag reasoning_control reasoning_format response_fields
    response_format return_progress return_tokens samplers sse_ping_interval stop store stream_options
    t_max_predict_ms t_max_prompt_ms thinking timings_per_token tool_choice top_logprobs top_n_sigma user verbose
    xtc_probability xtc_threshold""".split()
).union(_READERS)
"""What the upstream pin reads of a request, and what clients commonly send that changes no answer."""


def check_fields(presets: Presets, only_known: bool) -> None:
    """Refuses fields that the engine would silently ignore.

    An engine other than the pin may have fields of its own, so without `only_known` only near misses are refused.
    """
    for name, preset in presets.items():
        for key in (key for fields in preset.values() for key in fields if key not in KNOWN_FIELDS):
            if only_known or get_close_matches(key[:200], KNOWN_FIELDS, cutoff=0.85):
                raise UsageError(
                    f"The preset {name} has the field {key[:60]!r}, which the engine would ignore.",
                    did_you_mean(key, KNOWN_FIELDS) + "Change it or take it out.",
                )


class _Reader:
    """Gives YAML's texts their JSON types. It counts them, since anchors can make a small file huge."""

    def __init__(self) -> None:
        self._count = 0

    def _json(self, raw: Any, depth: int = 0) -> Any:
        self._count += 1
        if self._count > _MAX_VALUES or depth > _MAX_DEPTH:
            raise ValueError(
                f"presets of at most {_MAX_VALUES:,} values in all, nested at most {_MAX_DEPTH} deep"
            )
        if isinstance(raw, dict):
            return {key: self._json(value, depth + 1) for key, value in raw.items()}
        if isinstance(raw, list):
            return [self._json(value, depth + 1) for value in raw]
        if raw is None:
            return None
        if isinstance(raw, Quoted):
            return str(raw)
        return _number(raw) if _NUMBER.fullmatch(raw) else _TRUTHS.get(raw.lower(), raw)

    def _field(self, key: str, raw: Any) -> Any:
        guessed = self._json(raw)
        if raw is None:
            return None
        if key == "stop":
            texts = raw if isinstance(raw, list) else [raw]
            if not all(isinstance(text, str) for text in texts):
                raise ValueError("a text or a list of texts")
            return [str(text) for text in texts]
        if key in _READERS and not isinstance(raw, str):
            raise ValueError("a single value")
        return _READERS[key](raw) if key in _READERS else guessed

    def fields(self, raw: Any, where: str) -> dict[str, Any]:
        if not isinstance(raw, dict):
            raise ValueError(f"request fields under {where}, such as `temperature: 0.7`")
        given = [(_normal(key), value) for key, value in raw.items()]
        if taken := next((key for key, _ in given if key in _CLIENT_ONLY_FIELDS), None):
            raise ValueError(f"{where} no `{taken}`, which only the client can choose")
        arguments = dict(given).get(TEMPLATE_ARGUMENTS) or {}
        if not isinstance(arguments, dict):
            raise ValueError(f"a map for {where}.{TEMPLATE_ARGUMENTS}, such as `enable_thinking: false`")
        entries = [
            (key, value, key == "enable_thinking") for key, value in given if key != TEMPLATE_ARGUMENTS
        ]
        entries += [(key, value, key != "reasoning_effort") for key, value in arguments.items()]
        fields: dict[str, Any] = {}
        for key, value, is_for_template in entries:
            target = fields.setdefault(TEMPLATE_ARGUMENTS, {}) if is_for_template else fields
            if key in target:
                raise ValueError(f"`{key}` once under {where}, by one of its names")
            try:
                target[key] = self._field(key, value)
            except ValueError as error:
                raise ValueError(f"{error}, for {where}.{key}") from None
        return fields


def _normal(typed: str) -> str:
    key = typed.strip().lower().replace("-", "_")
    return "enable_thinking" if key in _THINKING_SWITCHES else _SYNONYMS.get(key, key)


def key_path(dotted: str) -> tuple[str, ...]:
    """Where `NAME.defaults.FIELD`, or a start of it, lies in `Presets`. The name may hold dots."""
    name, *rest = re.split(r"\.(defaults|force)(?:\.|$)", dotted, maxsplit=1, flags=re.IGNORECASE)
    if not rest or not rest[1]:
        return name, *map(str.lower, rest[:1])
    first, *inner = rest[1].split(".")
    field = [_normal(first), *inner]
    if field == ["enable_thinking"]:
        field.insert(0, TEMPLATE_ARGUMENTS)
    elif field == [TEMPLATE_ARGUMENTS, "reasoning_effort"]:
        del field[0]
    return name, rest[0].lower(), *field


def _read(raw: Raw, _: str) -> Presets:
    if not isinstance(raw, dict):
        raise ValueError("a map from each name to its `defaults` and `force`")
    reader, presets, seen = _Reader(), {}, set()
    for typed, preset in raw.items():
        name = typed.strip()
        if not name or not name.isprintable() or name.lower() in seen:
            raise ValueError(f"each preset a name of its own, on one line, which {name[:60]!r} is not")
        seen.add(name.lower())
        if not isinstance(preset or {}, dict) or any(part.lower() not in _PARTS for part in preset or {}):
            raise ValueError(f"the request fields of {name} under `defaults` or `force`")
        presets[name] = {
            part.lower(): reader.fields(given, f"{name}.{part}")
            for part, given in (preset or {}).items()
            if given is not None
        }
    return presets


_PRESET_SCHEMA = {
    "type": ["object", "null"],
    "properties": {
        "defaults": {"type": ["object", "null"], "description": "Request fields that the client left out."},
        "force": {"type": ["object", "null"], "description": "Request fields that replace the client's."},
    },
    "additionalProperties": False,
}
PRESETS = ValueType("PRESETS", _read, {"type": "object", "additionalProperties": _PRESET_SCHEMA})
