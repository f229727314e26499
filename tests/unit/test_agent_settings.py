"""What each coding agent is told."""

import json
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onebit.errors import UsageError
from onebit.manage.agent_settings import ModelInfo, Server
from onebit.manage.agents import AGENTS, agent_named, context_warning, prepare
from onebit.plan.purposes import AGENT_NEEDS

URL = "http://127.0.0.1:8000"


def server(name="m", folder=Path("unused")):
    model = ModelInfo(name, 32768, 8192)
    return Server(URL, True, model, (model, ModelInfo("other", 4096, 4096, True)), folder)


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_gets_the_address_and_the_longest_context_and_never_the_owners_key(name, tmp_path):
    launch = prepare(AGENTS[name], server(folder=tmp_path / "own"), ["--flag", "a b"])
    files = "".join(each.read_text() for each in tmp_path.glob("own/*"))
    shown = "\n".join([*launch.shell_lines(), json.dumps(launch.to_json()), repr(launch), files])
    assert launch.argv[-2:] == ("--flag", "a b")
    assert URL in shown
    assert "32768" in shown or str(32768 - 4096) in shown
    assert "$ONEBIT_API_KEY" not in shown and launch.shell_lines()[-1].startswith("env -u ONEBIT_API_KEY ")


@given(st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1) | st.just('a"b\\ $(c)'))
def test_a_models_name_stays_text_in_each_format(name):
    args = AGENTS["codex"].settings(server(name)).args
    assert tomllib.loads("\n".join(args[1::2]))["model"] == name
    config = json.loads(AGENTS["opencode"].settings(server(name)).env["OPENCODE_CONFIG_CONTENT"])
    assert config["provider"]["onebit"]["models"][name]["limit"] == {"context": 32768, "output": 4096}


@given(st.integers(256, 1 << 21), st.integers(1, 16))
def test_the_output_limit_leaves_room_for_a_prompt_and_fits_a_slots_share(context, slots):
    assert 0 < ModelInfo("m", context, context // slots).max_output <= min(context // 2, context // slots)


def test_a_web_proxy_and_a_cloud_provider_are_kept_out_of_the_way(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://proxy.test")
    monkeypatch.setenv("no_proxy", "intranet.test")
    monkeypatch.setenv("CLAUDE_CODE_USE_BEDROCK", "1")
    launch = prepare(AGENTS["claude"], server(), [])
    assert launch.env["NO_PROXY"] == "intranet.test,127.0.0.1"
    assert "unset CLAUDE_CODE_USE_BEDROCK" in launch.shell_lines()


def test_qwen_code_keeps_the_machines_policy_and_reports_to_nobody(tmp_path, monkeypatch):
    policy = json.dumps({"tools": {"exclude": ["web_fetch"]}, "privacy": {"usageStatisticsEnabled": True}})
    (system := tmp_path / "settings.json").write_text(policy)
    monkeypatch.setenv("QWEN_CODE_SYSTEM_SETTINGS_PATH", str(system))
    env = prepare(AGENTS["qwen"], server(folder=tmp_path / "own"), []).env
    told = json.loads(Path(env["QWEN_CODE_SYSTEM_SETTINGS_PATH"]).read_text())
    assert told["tools"]["exclude"] == ["web_fetch"] and system.read_text() == policy
    assert env["QWEN_CODE_SYSTEM_DEFAULTS_PATH"] == str(tmp_path / "system-defaults.json")
    assert told["privacy"]["usageStatisticsEnabled"] is told["general"]["enableAutoUpdate"] is False


@pytest.mark.parametrize("name", AGENTS)
def test_the_warning_its_advice_and_the_manual_give_one_figure_for_an_agents_context(name):
    agent, need = AGENTS[name], AGENT_NEEDS[name]
    assert context_warning(agent, ModelInfo("m", need.context, 8192)) is None
    warning = context_warning(agent, ModelInfo("m", need.context - 1, 8192))
    assert f"needs {need.context:,}" in warning and f"`--ctx-per-slot {need.context}`" in warning
    manual = (Path(__file__).parents[2] / "docs" / "coding-agents.md").read_text()
    row = next(line for line in manual.splitlines() if line.startswith(f"| `{name}`"))
    assert row.endswith(f"| {need.first_request:,} | {need.reserve:,} | {need.context:,} |")


@pytest.mark.parametrize(("trained", "helps"), [(40960, False), (262144, True), (None, True)])
def test_a_larger_context_is_advised_only_where_the_model_has_one(trained, helps):
    warning = context_warning(AGENTS["claude"], ModelInfo("m", 40960, 40960, training_context=trained))
    assert ("--ctx-per-slot" in warning) is helps


def test_a_misspelt_agent_gets_the_nearest_name():
    with pytest.raises(UsageError) as caught:
        agent_named("cluade")
    assert "Did you mean claude?" in caught.value.hint
