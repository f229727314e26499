"""Every setting, declared once. The command line, YAML files and the JSON Schema all derive from this.

Run `make docs` after a change.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

from onebit.config import types, values
from onebit.config.files import FORMAT
from onebit.config.presets import PRESETS
from onebit.config.types import SPEC, ValueType

DEVICES = ("hrx", "vulkan", "hip", "cpu")
FAMILIES = ("upstream", "hrx", "strix-halo")
CACHE_TYPES = ("f16", "bf16", "f32", "f8_e4m3", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
DEVICE = types.choice("auto", *DEVICES, rocm="hip")

Scope = Literal["model", "server", "file"]
"""`model` and `server` settings are also options; `file` settings are only typed in YAML."""
T = TypeVar("T")


@dataclass(frozen=True)
class Option:
    type: ValueType
    help: str
    scope: Scope
    also: tuple[str, ...]
    """Spellings on the command line besides the key with dashes."""


def _setting(default: T, type: ValueType, text: str, *also: str, scope: Scope = "model") -> T:
    return field(default=default, metadata={"option": Option(type, text, scope, also)})


def _server(default: T, type: ValueType, text: str, *also: str) -> T:
    return _setting(default, type, text, *also, scope="server")


def _file(default: T, type: ValueType, text: str) -> T:
    return _setting(default, type, text, scope="file")


_PURPOSE = types.choice(
    *("agent", "chat", "editor", "embedding", "reranking", "transcription", "speech"),
    embeddings="embedding",
    rerank="reranking",
    completion="editor",
    stt="transcription",
    tts="speech",
)
_FLASH = types.choice(
    "on", "off", "auto", true="on", yes="on", false="off", no="off", **{"1": "on", "0": "off"}
)


@dataclass(frozen=True)
class Settings:
    """The merged layers. None means that nobody set it, so the planner may choose. Memory is in MiB."""

    model: str | None = _setting(
        None, types.MODEL, "A GGUF path, a library name or owner/repo[:quant].", "-m"
    )
    device: str = _setting("auto", DEVICE, "Where to run. auto tries vulkan, hip, then cpu.")
    gpu: str | None = _setting(
        None, types.words("ID"), "Which GPUs: all, or a list of PCI addresses, numbers or parts of names."
    )
    parallel: int | None = _setting(None, types.count(1, 256), "Slots: requests served at once.", "-np")
    ctx_size: int | None = _setting(
        None, types.count(0), "Total context over all slots; 32k is 32768, 0 the model's own.", "-c"
    )
    ctx_per_slot: int | None = _setting(None, types.count(), "Context that each slot can count on.")
    draft: str | None = _setting(None, types.MODEL_OR_NONE, "A draft model for speculation.")
    spec: str = _setting(
        "auto",
        SPEC,
        "Kind of speculation, or a draft's kind and an n-gram's: mtp,ngram-mod. "
        "auto takes the draft file, or on a GPU the model's own MTP head.",
    )
    draft_max: int | None = _setting(None, types.count(1, 1024), "Tokens to draft at each step.")
    mmproj: str | None = _setting(
        None, types.MODEL_OR_NONE, "The projector for images or audio. Found beside the model if not given."
    )
    embedding: bool | None = _setting(
        None, types.SWITCH, "Serve embeddings. Told from the model if not given."
    )
    reranking: bool | None = _setting(
        None, types.SWITCH, "Serve reranking. Told from the model if not given."
    )
    purpose: str | None = _setting(
        None,
        _PURPOSE,
        "What the model is for: it gets such requests when they name no model, and a context to suit.",
    )
    alias: tuple[str, ...] = _setting((), types.several(types.word("NAME")), "A public name for the model.")
    flash_attn: str | None = _setting(None, _FLASH, "Flash attention.")
    gpu_layers: str | None = _setting(None, types.LAYERS, "Layers on the GPU; auto leaves it to the engine.")
    batch_size: int | None = _setting(None, types.count(), "Prompt tokens to take in at each step.")
    ubatch_size: int | None = _setting(None, types.count(), "Prompt tokens to compute at once.")
    max_pause: float = _setting(
        1.0, types.SECONDS, "The longest that a stream should wait for another's prompt; 0 is no limit."
    )
    threads: int | None = _setting(None, types.count(1, 4096), "CPU threads.")
    cache_ram: int | None = _setting(
        None, types.CACHE_RAM, "Host memory for the engine's own prompt cache; -1 is no limit."
    )
    park_ram: int | None = _setting(
        None, types.MEMORY, "Host memory for conversations that leave their slot."
    )
    cache_type: str | None = _setting(
        None, types.choice(*CACHE_TYPES), "Type of both halves of the KV cache."
    )
    engine: str | None = _setting(None, types.word("NAME"), "An engine from `onebit engine list`.")
    llama_server: str | None = _setting(
        None, types.PROGRAM, "Any llama-server binary, in place of an engine."
    )
    env: Mapping[str, str | None] | None = _setting(None, types.ENV, "Set a variable for the engine.")
    unset_env: tuple[str, ...] = _setting(
        (), types.several(types.scalar("NAME", types.variable_name)), "Hide a variable from the engine."
    )
    ignore_rule: tuple[str, ...] = _setting((), types.several(types.word("ID")), "Go past one rule.")
    rpc: tuple[str, ...] = _setting(
        (), types.several(types.scalar("HOST:PORT,...", values.endpoint)), "Spread the model over workers."
    )
    stall_timeout: float = _setting(
        60.0, types.POSITIVE_SECONDS, "Replace an engine that makes no progress for this long."
    )
    max_restarts: int = _setting(5, types.count(0, 10000), "Give up after this many restarts in a row.")
    memory_check: bool = _setting(True, types.SWITCH, "Refuse a launch that does not fit in memory.")
    memory_size: int | None = _setting(None, types.MEMORY, "Memory that the model takes, if it is no GGUF.")
    memory_floor: int = _setting(0, types.MEMORY, "Stop cleanly when available memory falls below this.")
    start_gate: int | None = _setting(
        None, types.MEMORY, "Start only while at most this much GPU memory is in use."
    )
    leak_margin: int | None = _setting(
        None, types.MEMORY, "Replace an engine that outgrows its plan by this much; 0 never does."
    )
    self_check: bool = _setting(True, types.SWITCH, "Check for mixed or corrupt answers before serving.")
    adapt: bool = _setting(True, types.SWITCH, "Adapt requests that the engine would fail on or cut short.")
    keep_cache: bool = _setting(
        False, types.SWITCH, "Keep conversations on disk, over a swap, stop or crash."
    )
    keep_cache_limit: int = _setting(16384, types.MEMORY, "Most disk space for all kept prompt caches.")
    idle_unload: float = _setting(0.0, types.SECONDS, "Unload the model after this long without a request.")

    host: str = _server("127.0.0.1", types.word("ADDRESS"), "Address to listen on.")
    port: int = _server(8000, types.count(0, 65535), "Port to listen on; 0 takes a free one.", "-p")
    api_key_file: str | None = _server(
        None, types.PATH, "A file of further API keys, one a line. See `onebit key --help`."
    )
    allow_unauthenticated: bool = _server(False, types.SWITCH, "Listen beyond loopback without a key.")
    allow_host: tuple[str, ...] = _server(
        (), types.several(types.word("NAME")), "A further name by which clients may reach this server."
    )
    allow_origin: tuple[str, ...] = _server(
        (), types.several(types.word("ORIGIN")), "A web origin whose pages may call this server."
    )
    max_queue: int = _server(
        512, types.count(0, 100000), "Requests of one key that may wait for a model; more get 429."
    )
    max_body: int = _server(128, types.MEMORY, "Largest request body.")
    drain_timeout: float = _server(
        30.0, types.SECONDS, "Time for requests to end at a stop. If given, at a reload or restart too."
    )
    memory_budget: int | None = _server(None, types.MEMORY, "Most memory for all resident models together.")
    fallback_model: str | None = _server(
        None, types.word("NAME"), "Of several models, the one for unknown names."
    )

    args: tuple[str, ...] = _file((), types.ARGS, "llama-server arguments, merged by flag.")
    family: str | None = _file(None, types.choice(*FAMILIES), "The engine family that this profile needs.")
    presets: Mapping[str, Any] | None = _file(
        None, PRESETS, "Further names for the model, each with request fields."
    )
    keep_loaded: bool = _file(False, types.SWITCH, "Load at the start and never unload.")
    preload: bool = _file(False, types.SWITCH, "Of several models, load this one at the start.")
    default_model: str | None = _file(None, types.MODEL, "The model to use when none is named.")
    model_dirs: tuple[str, ...] = _file(
        (), types.several(types.PATH, commas=False), "Folders that hold models."
    )
    extends: tuple[str, ...] = _file(
        (), types.several(types.word("PROFILE")), "Profiles to build on, weakest first."
    )
    description: str = _file("", types.TEXT, "What this profile is for.")
    unverified: tuple[str, ...] = _file(
        (), types.several(types.TEXT, commas=False), "What `onebit tune` could not verify about this profile."
    )

    given: frozenset[str] = field(default=frozenset(), compare=False)
    """The keys that somebody set. It is no setting itself."""

    @property
    def unload_drain_seconds(self) -> float:
        """How long a reload, a restart or an unload waits for running answers."""
        return self.drain_timeout if "drain_timeout" in self.given else math.inf


OPTIONS: dict[str, Option] = {
    each.name: each.metadata["option"] for each in fields(Settings) if each.metadata
}

EITHER_OR = (("ctx_size", "ctx_per_slot"), ("engine", "llama_server"))
"""Pairs that are one setting: the stronger layer's choice removes the weaker's."""


def option_name(key: str) -> str:
    return "--" + key.replace("_", "-")


def json_schema() -> dict[str, Any]:
    properties: dict[str, Any] = {"format": {"const": FORMAT, "description": "The file's format version."}}
    for key, option in OPTIONS.items():
        properties[key] = {"description": option.help, **option.type.schema}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "onebit profile or config.yaml",
        "type": "object",
        "properties": properties,
        "additionalProperties": False,
    }
