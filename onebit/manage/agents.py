"""What each coding agent must be told, in its own terms, and starting one. The user's settings are left alone."""

import json
import os
import shlex
import shutil
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

from onebit.config import keys, secrets
from onebit.config.files import write_atomic
from onebit.errors import UsageError, did_you_mean

_PROVIDER = "onebit"
_KEY_VARIABLE = "ONEBIT_AGENT_KEY"
"""Not the variable that `onebit serve` reads, which pasted settings would overwrite."""
_TIMEOUT_MS = 3_600_000
"""A long prompt on a local GPU takes longer than agents wait by default, and they then send it again."""
_MAX_OUTPUT_TOKENS = 32_000
_CODEX_TOOL_OUTPUT_TOKENS = 2_500
"""Its own limit, for a model that it does not know."""
_NO_KEY = "none"
"""Agents refuse to start without a key, also for a server that asks for none."""
_PROXIES = ("http_proxy", "HTTP_PROXY", "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY")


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


@dataclass(frozen=True)
class Agent:
    program: str
    title: str
    install: str
    system_prompt_tokens: int
    """Roughly the tokens that it sends before the user's first word."""
    min_context: int
    """With less, it summarises its history every few turns, or cannot begin."""
    settings: Callable[[Server], AgentSettings]
    needs_tools: bool = True


def _claude(server: Server) -> AgentSettings:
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


def _codex(server: Server) -> AgentSettings:
    provider, model = f"model_providers.{_PROVIDER}", server.model
    # Codex takes a tool's output for a token in 4 bytes, until an answer gives the true count. Digits take one each.
    tool_output = min(model.context // 16, _CODEX_TOOL_OUTPUT_TOKENS)
    uncounted = 3 * tool_output
    values = {
        "model": model.name,
        "model_provider": _PROVIDER,
        f"{provider}.name": _PROVIDER,
        f"{provider}.base_url": f"{server.url}/v1",
        f"{provider}.env_key": _KEY_VARIABLE,
        f"{provider}.wire_api": "responses",
        f"{provider}.stream_idle_timeout_ms": _TIMEOUT_MS,
        "model_context_window": model.context,
        "model_auto_compact_token_limit": model.context - model.max_output - uncounted,
        "tool_output_token_limit": tool_output,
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
            "limit": {"context": each.context, "output": each.max_output},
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


AGENTS = {
    each.program: each
    for each in (
        Agent("claude", "Claude Code", "npm install -g @anthropic-ai/claude-code", 13_000, 49_152, _claude),
        Agent("codex", "Codex", "npm install -g @openai/codex", 10_000, 24_576, _codex),
        Agent("opencode", "opencode", "npm install -g opencode-ai", 8_000, 24_576, _opencode),
        Agent("aider", "aider", "pipx install aider-chat", 1_000, 8_192, _aider, needs_tools=False),
    )
}


def agent_named(name: str) -> Agent:
    if (agent := AGENTS.get(name.lower())) is None:
        raise UsageError(
            f"onebit knows no agent {name!r}.", f"{did_you_mean(name, AGENTS)}It knows {', '.join(AGENTS)}."
        )
    return agent


def find_program(agent: Agent) -> str:
    if (path := shutil.which(agent.program)) is None:
        raise UsageError(
            f"{agent.title} is not installed: there is no `{agent.program}` on PATH.",
            f"Get it with `{agent.install}`.",
        )
    return path


def lack_of_tools(agent: Agent, model: ModelInfo) -> UsageError | None:
    if model.supports_tools or not agent.needs_tools:
        return None
    return UsageError(
        f"{agent.title} works by calling tools, and the chat template of {model.name} has no place for them.",
        "Serve another model, or give this one another template with `-- --chat-template-file FILE`.",
    )


def context_warning(agent: Agent, model: ModelInfo) -> str | None:
    if model.context >= agent.min_context:
        return None
    fix = model.more_context or "Serve the model with a larger --ctx-size, or fewer slots."
    if model.training_context and model.training_context < agent.min_context:
        fix = f"The model was trained for {model.training_context:,}, so choose one with a longer context."
    return (
        f"{model.name} takes {model.context:,} tokens a request, which is too few for {agent.title}: "
        f"its own instructions take about {agent.system_prompt_tokens:,}, and it needs {agent.min_context:,} or more "
        f"to work well. {fix}"
    )


def _proxy_exemption(url: str, inherited: Mapping[str, str]) -> dict[str, str]:
    """Without this, an agent would send its prompts for this machine to the user's web proxy."""
    if not any(inherited.get(name) for name in _PROXIES):
        return {}
    exempt = inherited.get("no_proxy") or inherited.get("NO_PROXY") or ""
    hosts = exempt if exempt == "*" else ",".join(filter(None, (exempt, urlsplit(url).hostname)))
    return {"no_proxy": hosts, "NO_PROXY": hosts}


@dataclass(frozen=True)
class AgentLaunch:
    argv: tuple[str, ...]
    env: Mapping[str, str | None]
    """Changes to the inherited environment, less the key. None unsets."""
    key_variable: str
    needs_key: bool

    def to_json(self) -> dict[str, Any]:
        shown = f"${_KEY_VARIABLE}" if self.needs_key else _NO_KEY
        return {"argv": self.argv, "env": {**self.env, self.key_variable: shown}}

    def shell_lines(self) -> list[str]:
        """They name the key's variable, and never hold the key."""
        lines = [
            f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"
            for name, value in self.env.items()
        ]
        key = f'"${{{_KEY_VARIABLE}:?set it to a key from onebit key add}}"' if self.needs_key else _NO_KEY
        without_owners = ("env", "-u", secrets.VARIABLE) if self.needs_key else ()
        return [*lines, f"export {self.key_variable}={key}", shlex.join((*without_owners, *self.argv))]

    def become_agent(self, program: str, key: str | None) -> NoReturn:
        """Replaces this process, so that the terminal, signals and the exit status are the agent's own."""
        owners = keys.owners_secret()
        inherited = {
            name: value for name, value in os.environ.items() if not owners or value.strip() != owners
        }
        changed = {**inherited, **self.env, self.key_variable: key or _NO_KEY}
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that would be inherited.
            signal.signal(number, signal.SIG_DFL)
        os.execve(program, self.argv, {name: value for name, value in changed.items() if value is not None})


def prepare(agent: Agent, server: Server, user_args: Sequence[str]) -> AgentLaunch:
    settings = agent.settings(server)
    for path, text in settings.files.items():
        write_atomic(path, text)
    env = {name: value for name, value in settings.env.items() if value is not None or name in os.environ}
    env |= _proxy_exemption(server.url, os.environ)
    return AgentLaunch(
        (agent.program, *settings.args, *user_args), env, settings.key_variable, server.asks_for_keys
    )
