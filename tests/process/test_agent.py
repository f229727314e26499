"""`onebit agent` with a stand-in for the agent. `make agents` runs the real ones."""

import json
import os
import subprocess
import sys

import httpx
import pytest

from onebit.host import instances
from tests.support import headers
from tests.support.cli import onebit
from tests.support.serving import free_port, serving
from tests.support.standin import standin


@pytest.fixture
def tiny(tmp_path):
    return headers.model(tmp_path / "tiny.gguf", gib=0, general={"tokenizer.chat_template": "{{ tools }}"})


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A `claude` that prints how it was started, and ends with 7."""
    (program := tmp_path / "bin" / "claude").parent.mkdir()
    report = "print(json.dumps({'argv': sys.argv[1:], 'env': dict(os.environ)}))"
    program.write_text(f"#!{sys.executable} -S\nimport json, os, sys\n{report}\nsys.exit(7)\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent))


def test_the_agent_gets_an_ordinary_key_that_works_and_its_own_arguments(installed, tiny, tmp_path):
    (tmp_path / "keys").write_text("first-secret\nsecond-secret\n")
    flags = (
        "--device",
        "cpu",
        "--no-self-check",
        "--api-key-file",
        tmp_path / "keys",
        "--alias",
        "it's $(x)",
    )
    owners = {"ONEBIT_API_KEY": "owners-secret"}
    pool = ("-np", "4", "-c", "16384", "--", "-kvu")
    with serving(tiny, "--llama-server", standin(tmp_path / "engine"), *flags, *pool, env=owners):
        done = onebit("agent", "claude", "--", "--print", "--", "a b", code=7)
        started = json.loads(done.stdout)
        env = started["env"]
        assert started["argv"] == ["--print", "--", "a b"]
        assert (env["ANTHROPIC_MODEL"], env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) == ("it's $(x)", "16384")
        assert "too few for Claude Code" in done.stderr
        key = {"x-api-key": env["ANTHROPIC_AUTH_TOKEN"]}
        assert httpx.get(f"{env['ANTHROPIC_BASE_URL']}/v1/models", headers=key, trust_env=False).is_success

        assert (
            httpx.get(f"{env['ANTHROPIC_BASE_URL']}/metrics", headers=key, trust_env=False).status_code == 403
        )

        exported = owners | {"OPENAI_API_KEY": "owners-secret"}
        assert "-secret" not in onebit("agent", "claude", env=exported, code=7).stdout
        own = owners | {"ONEBIT_AGENT_KEY": "second-secret"}
        printed = onebit("agent", "claude", "--print", env=own).stdout
        assert "secret" not in printed
        own["PATH"] = f"{os.environ['PATH']}:{os.defpath}"
        pasted = subprocess.run(
            ["/bin/sh", "-c", printed], env=os.environ | own, capture_output=True, check=False
        )
        pasted_env = json.loads(pasted.stdout)["env"]
        assert "ONEBIT_API_KEY" not in pasted_env
        assert (pasted_env["ANTHROPIC_MODEL"], pasted_env["ANTHROPIC_AUTH_TOKEN"]) == (
            "it's $(x)",
            "second-secret",
        )
    assert list((tmp_path / "user").iterdir()) == []


def test_a_missing_agent_is_named_and_a_missing_server_is_started_on_request(installed, tiny, tmp_path, home):
    assert "npm install -g @openai/codex" in onebit("agent", "codex", code=2).stderr
    assert "--yes" in onebit("agent", "claude", code=1).stderr
    assert "absent.gguf" in onebit("agent", "claude", "--yes", "--model", "absent.gguf", code=2).stderr

    settings = {"llama_server": str(standin(tmp_path / "engine")), "device": "cpu", "self_check": False}
    (home / "config.yaml").write_text(json.dumps(settings))
    port = free_port()
    try:
        done = onebit("agent", "claude", "--yes", "--model", tiny, "--port", port, code=7)
        assert json.loads(done.stdout)["env"]["ANTHROPIC_BASE_URL"] == instances.find(port).url
    finally:
        for instance in instances.running():
            instance.stop(force=True)


def test_an_agent_is_not_started_on_a_template_without_tools(installed, tmp_path):
    model = headers.model(
        tmp_path / "plain.gguf", gib=0, general={"tokenizer.chat_template": "{{ messages }}"}
    )
    with serving(model, "--llama-server", standin(tmp_path / "engine"), "--device", "cpu", "--no-self-check"):
        assert "has no place for them" in onebit("agent", "claude", code=2).stderr
        assert "has no place for them" in onebit("agent", "claude", "--print").stderr
        assert "has no place for them" not in onebit("agent", "aider", "--print").stderr
