"""What each coding agent must be told, in its own terms. The user's settings files are left alone."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onebit.config.files import read_text
from onebit.errors import UsageError

_PROVIDER = "onebit"
KEY_VARIABLE = "ONEBIT_AGENT_KEY"
"""Not the variable that `onebit serve` reads, which pasted settings would overwrite."""
_TIMEOUT_MS = 3_600_000
"""A long prompt on a local GPU takes longer than agents wait by default, and they then send it again."""
_MAX_OUTPUT_TOKENS = 32_000
_MAX_TOOL_OUTPUT_TOKENS = 2_500
"""Codex's own limit, for a model that it does not know."""


@dataclass(frozen=True)
class ModelInfo:
    name: str
    context: int
    """The most that one request may take, prompt and answer together."""
    ctx_per_slot: int
    takes_images: bool = False
    training_context: int | None = None
    supports_tools: bool = True
    more_context: str = ""
    """How the server's plan would get a longer context."""

    @classmethod
    def of(cls, card: Mapping[str, Any]) -> "ModelInfo":
        """Reads an entry of /v1/models."""
        images = "image" in card["architecture"]["input_modalities"]
        sizes = card["longest_context"], card["context_length"]
        # A server of an earlier release does not say.
        later = card.get("supports_tools", True), card["meta"].get("more_context", "")
        return cls(card["id"], *sizes, images, card["meta"]["n_ctx_train"], *later)

    @property
    def max_output(self) -> int:
        """Agents set this much of the context aside, so a small context gets a small one."""
        return min(max(self.context // 8, 1024), self.context // 2, self.ctx_per_slot, _MAX_OUTPUT_TOKENS)

    @property
    def max_tool_output(self) -> int:
        """In tokens of 4 bytes, as agents guess until an answer gives the true count."""
        return min(self.context // 16, _MAX_TOOL_OUTPUT_TOKENS)

    @property
    def summarise_at(self) -> int:
        """Leaves room for the answer, and for a tool's output of digits, which take a token each."""
        return self.context - self.max_output - 3 * self.max_tool_output

    @property
    def inputs(self) -> list[str]:
        return ["text", "image"] if self.takes_images else ["text"]


@dataclass(frozen=True)
class Server:
    url: str
    asks_for_keys: bool
    model: ModelInfo
    chat_models: tuple[ModelInfo, ...]
    folder: Path
    """One of onebit's own, for an agent that takes a setting only from a file."""


@dataclass(frozen=True)
class AgentSettings:
    key_variable: str
    """The key travels in the environment, since anyone can read a process's arguments."""
    env: Mapping[str, str | None] = field(default_factory=dict)
    """None unsets."""
    args: tuple[str, ...] = ()
    files: Mapping[Path, str] = field(default_factory=dict)


def claude(server: Server) -> AgentSettings:
    model = server.model
    tiers = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU")]
    env: dict[str, str | None] = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_API_KEY": "",
        **dict.fromkeys(("ANTHROPIC_MODEL", *tiers, "CLAUDE_CODE_SUBAGENT_MODEL"), model.name),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(model.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(model.max_output),
        # That header opens the prompt and differs between conversations, which would spoil the cache.
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        # Otherwise an address or a model in the user's settings.json would win over these.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
        "API_TIMEOUT_MS": str(_TIMEOUT_MS),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(_TIMEOUT_MS),
        "ANTHROPIC_SMALL_FAST_MODEL": None,
    }
    for cloud in ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "GATEWAY"):
        env[f"CLAUDE_CODE_USE_{cloud}"] = None
    return AgentSettings("ANTHROPIC_AUTH_TOKEN", env)


def codex(server: Server) -> AgentSettings:
    provider, model = f"model_providers.{_PROVIDER}", server.model
    values = {
        "model": model.name,
        "model_provider": _PROVIDER,
        f"{provider}.name": _PROVIDER,
        f"{provider}.base_url": f"{server.url}/v1",
        f"{provider}.env_key": KEY_VARIABLE,
        f"{provider}.wire_api": "responses",
        f"{provider}.stream_idle_timeout_ms": _TIMEOUT_MS,
        "model_context_window": model.context,
        "model_auto_compact_token_limit": model.summarise_at,
        "tool_output_token_limit": model.max_tool_output,
        "web_search": "disabled",  # OpenAI's servers run that tool.
    }
    args: list[str] = []
    for name, value in values.items():
        args += ["-c", f"{name}={json.dumps(value, ensure_ascii=False)}"]  # JSON's scalars are TOML too.
    return AgentSettings(KEY_VARIABLE, args=tuple(args))


def opencode(server: Server) -> AgentSettings:
    models = {
        each.name: {
            "name": each.name,
            "limit": {"context": each.context, "output": each.max_output},
            "modalities": {"input": each.inputs, "output": ["text"]},
        }
        for each in server.chat_models
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": _PROVIDER,
        "options": {"baseURL": f"{server.url}/v1", "apiKey": f"{{env:{KEY_VARIABLE}}}", "timeout": False},
        "models": models,
    }
    chosen = f"{_PROVIDER}/{server.model.name}"
    config = {"provider": {_PROVIDER: provider}, "model": chosen, "small_model": chosen}
    return AgentSettings(KEY_VARIABLE, {"OPENCODE_CONFIG_CONTENT": json.dumps(config)})


def aider(server: Server) -> AgentSettings:
    metadata = {
        f"openai/{each.name}": {
            "max_input_tokens": each.context - each.max_output,
            "max_output_tokens": each.max_output,
            "input_cost_per_token": 0,
            "output_cost_per_token": 0,
            "litellm_provider": "openai",
            "mode": "chat",
            "supports_vision": each.takes_images,
        }
        for each in server.chat_models
    }
    file, chosen = server.folder / "aider-models.json", f"openai/{server.model.name}"
    # aider's own options, because a project's .env file would win over OPENAI_API_BASE and OPENAI_API_KEY.
    args = (
        f"--openai-api-base={server.url}/v1",
        *(f"--{role}={chosen}" for role in ("model", "weak-model", "editor-model")),
        f"--model-metadata-file={file}",
    )
    return AgentSettings("AIDER_OPENAI_API_KEY", args=args, files={file: json.dumps(metadata, indent=2)})


def pi(server: Server) -> AgentSettings:
    models = [
        {
            "id": each.name,
            "name": each.name,
            "reasoning": False,  # pi then asks for no effort, and still shows what the model thinks.
            "input": each.inputs,
            "cost": dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0),
            "contextWindow": each.context,
            "maxTokens": each.max_output,
        }
        for each in server.chat_models
    ]
    provider = {
        "baseUrl": f"{server.url}/v1",
        "apiKey": KEY_VARIABLE,
        "api": "openai-completions",
        "models": models,
    }
    # Only an extension can add a provider from outside the folder that holds the user's settings and history.
    file = server.folder / "pi-provider.js"
    extension = (
        f'export default (pi) => pi.registerProvider("{_PROVIDER}", {json.dumps(provider, indent=2)});\n'
    )
    args = ("--extension", str(file), "--provider", _PROVIDER, "--model", server.model.name)
    return AgentSettings(KEY_VARIABLE, {"PI_OFFLINE": "1"}, args, {file: extension})


def _merged(weaker: Any, stronger: Any) -> Any:
    if not (isinstance(weaker, dict) and isinstance(stronger, dict)):
        return stronger
    return weaker | {key: _merged(weaker.get(key), value) for key, value in stronger.items()}


def qwen(server: Server) -> AgentSettings:
    """Only its system settings beat the user's. onebit names a copy of them, so that the machine's policy holds."""
    model, url = server.model, f"{server.url}/v1"
    models = [
        {
            "id": each.name,
            "baseUrl": url,
            "envKey": KEY_VARIABLE,
            "generationConfig": {
                "contextWindowSize": each.context,
                "timeout": _TIMEOUT_MS,
                "modalities": {"image": each.takes_images},
                "samplingParams": {"max_tokens": each.max_output},
                "splitToolMedia": True,
            },
        }
        for each in server.chat_models
    ]
    settings = {
        "modelProviders": {"openai": models},
        "security": {"auth": {"selectedType": "openai"}},
        "model": {"chatCompression": {"contextPercentageThreshold": model.summarise_at / model.context}},
        "tools": {"truncateToolOutputThreshold": 4 * model.max_tool_output},
        "general": {"enableAutoUpdate": False},
        "privacy": {"usageStatisticsEnabled": False},
    }
    system = Path(os.environ.get("QWEN_CODE_SYSTEM_SETTINGS_PATH") or "/etc/qwen-code/settings.json")
    try:
        policy = json.loads(read_text(system)) if system.exists() else {}
    except ValueError as error:
        raise UsageError(
            f"{system} is not plain JSON: {error}.", "Mend it, and leave out comments."
        ) from None
    file = server.folder / "qwen-settings.json"
    env = {
        "QWEN_CODE_SYSTEM_SETTINGS_PATH": str(file),
        "QWEN_CODE_SYSTEM_DEFAULTS_PATH": os.environ.get("QWEN_CODE_SYSTEM_DEFAULTS_PATH")
        or str(system.with_name("system-defaults.json")),
    }
    # With the address, a name that is not in the list goes to this server too, and not to Alibaba's.
    args = (f"--model={model.name}", f"--openai-base-url={url}")
    return AgentSettings(KEY_VARIABLE, env, args, {file: json.dumps(_merged(policy, settings), indent=2)})
