"""The coding agents that onebit knows: checking that a model suits one, and starting it."""

import os
import shlex
import shutil
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn
from urllib.parse import urlsplit

from onebit.config import keys, secrets
from onebit.config.files import write_atomic
from onebit.errors import UsageError, did_you_mean
from onebit.manage import agent_settings
from onebit.manage.agent_settings import KEY_VARIABLE, AgentSettings, ModelInfo, Server
from onebit.plan.purposes import AGENT_NEEDS

_NO_KEY = "none"
"""Agents refuse to start without a key, also for a server that asks for none."""
_PROXIES = ("http_proxy", "HTTP_PROXY", "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY")


@dataclass(frozen=True)
class Agent:
    program: str
    title: str
    install: str
    settings: Callable[[Server], AgentSettings]
    needs_tools: bool = True


AGENTS = {
    each.program: each
    for each in (
        Agent("claude", "Claude Code", "npm install -g @anthropic-ai/claude-code", agent_settings.claude),
        Agent("codex", "Codex", "npm install -g @openai/codex", agent_settings.codex),
        Agent("opencode", "opencode", "npm install -g opencode-ai", agent_settings.opencode),
        Agent("pi", "pi", "npm install -g @mariozechner/pi-coding-agent", agent_settings.pi),
        Agent("qwen", "Qwen Code", "npm install -g @qwen-code/qwen-code", agent_settings.qwen),
        Agent("aider", "aider", "pipx install aider-chat", agent_settings.aider, needs_tools=False),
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
    need = AGENT_NEEDS[agent.program]
    if model.context >= need.context:
        return None
    fix = model.more_context or f"Serve the model with `--ctx-per-slot {need.context}`."
    if model.training_context and model.training_context < need.context:
        fix = f"The model was trained for {model.training_context:,}, so choose one with a longer context."
    return (
        f"{model.name} takes {model.context:,} tokens a request, which is too few for {agent.title}: "
        f"its own instructions take about {need.first_request:,}, and it needs {need.context:,} or more "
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
        shown = f"${KEY_VARIABLE}" if self.needs_key else _NO_KEY
        return {"argv": self.argv, "env": {**self.env, self.key_variable: shown}}

    def shell_lines(self) -> list[str]:
        """They name the key's variable, and never hold the key."""
        lines = [
            f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"
            for name, value in self.env.items()
        ]
        key = f'"${{{KEY_VARIABLE}:?set it to a key from onebit key add}}"' if self.needs_key else _NO_KEY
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
