"""What each coding agent must be told, in its own terms. Nothing here reads or changes the user's settings."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from onebit.errors import UsageError, did_you_mean

_PROVIDER = "onebit"
_KEY_VARIABLE = "ONEBIT_AGENT_KEY"
"""Not the variable that `onebit serve` reads, which pasted settings would overwrite."""
_PATIENCE_MS = 3_600_000
"""A long prompt on a local GPU takes longer than agents wait by default, and they then send it again."""
_LONGEST_ANSWER = 32_000


@dataclass(frozen=True)
class ModelInfo:
    name: str
    context: int
    """The most that one request may take, prompt and answer together."""
    slot_share: int
    takes_images: bool = False
    training_context: int | None = None

    @property
    def output(self) -> int:
        """Agents set this much of the context aside, so a small context gets a small one."""
        return min(max(self.context // 8, 1024), self.context // 2, self.slot_share, _LONGEST_ANSWER)


@dataclass(frozen=True)
class Server:
    url: str
    key: str | None = field(repr=False)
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


@dataclass(frozen=True)
class Agent:
    program: str
    title: str
    install: str
    first_prompt: int
    """Roughly the tokens that it sends before the user's first word."""
    least_context: int
    """With less, it summarises its history every few turns, or cannot begin."""
    settings: Callable[[Server], AgentSettings]


def _claude(server: Server) -> AgentSettings:
    model = server.model
    tiers = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU")]
    env: dict[str, str | None] = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_API_KEY": "",
        **dict.fromkeys(("ANTHROPIC_MODEL", *tiers, "CLAUDE_CODE_SUBAGENT_MODEL"), model.name),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(model.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(model.output),
        # That header opens the prompt and differs between conversations, which would spoil the cache.
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        # Otherwise an address or a model in the user's settings.json would win over these.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
        "API_TIMEOUT_MS": str(_PATIENCE_MS),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(_PATIENCE_MS),
        "ANTHROPIC_SMALL_FAST_MODEL": None,
    }
    for cloud in ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "GATEWAY"):
        env[f"CLAUDE_CODE_USE_{cloud}"] = None
    return AgentSettings("ANTHROPIC_AUTH_TOKEN", env)


def _codex(server: Server) -> AgentSettings:
    provider = f"model_providers.{_PROVIDER}"
    values = {
        "model": server.model.name,
        "model_provider": _PROVIDER,
        f"{provider}.name": _PROVIDER,
        f"{provider}.base_url": f"{server.url}/v1",
        f"{provider}.env_key": _KEY_VARIABLE,
        f"{provider}.wire_api": "responses",
        f"{provider}.stream_idle_timeout_ms": _PATIENCE_MS,
        "model_context_window": server.model.context,
        "model_auto_compact_token_limit": server.model.context - server.model.output,
        "web_search": "disabled",  # OpenAI's servers run that tool.
    }
    args: list[str] = []
    for name, value in values.items():
        args += ["-c", f"{name}={json.dumps(value, ensure_ascii=False)}"]  # JSON's scalars are TOML too.
    return AgentSettings(_KEY_VARIABLE, args=tuple(args))


def _opencode(server: Server) -> AgentSettings:
    models = {
        each.name: {
            "name": each.name,
            "limit": {"context": each.context, "output": each.output},
            "modalities": {"input": ["text", "image"] if each.takes_images else ["text"], "output": ["text"]},
        }
        for each in server.chat_models
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": _PROVIDER,
        "options": {"baseURL": f"{server.url}/v1", "apiKey": f"{{env:{_KEY_VARIABLE}}}", "timeout": False},
        "models": models,
    }
    chosen = f"{_PROVIDER}/{server.model.name}"
    config = {"provider": {_PROVIDER: provider}, "model": chosen, "small_model": chosen}
    return AgentSettings(_KEY_VARIABLE, {"OPENCODE_CONFIG_CONTENT": json.dumps(config)})


def _aider(server: Server) -> AgentSettings:
    metadata = {
        f"openai/{each.name}": {
            "max_input_tokens": each.context - each.output,
            "max_output_tokens": each.output,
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


AGENTS = {
    each.program: each
    for each in (
        Agent("claude", "Claude Code", "npm install -g @anthropic-ai/claude-code", 13_000, 49_152, _claude),
        Agent("codex", "Codex", "npm install -g @openai/codex", 10_000, 24_576, _codex),
        Agent("opencode", "opencode", "npm install -g opencode-ai", 8_000, 24_576, _opencode),
        Agent("aider", "aider", "pipx install aider-chat", 1_000, 8_192, _aider),
    )
}


def agent_named(name: str) -> Agent:
    if (agent := AGENTS.get(name.lower())) is None:
        raise UsageError(
            f"onebit knows no agent {name!r}.", f"{did_you_mean(name, AGENTS)}It knows {', '.join(AGENTS)}."
        )
    return agent
