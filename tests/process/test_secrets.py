"""Keys, tokens and passwords reach the engine, and nothing that onebit shows."""

import shlex

import pytest

from tests.support import faulty
from tests.support.chat_server import chat_server
from tests.support.cli import onebit
from tests.support.planning import call
from tests.support.serving import serving

SECRET = "s3cret-value"
PROXY = f"HTTPS_PROXY=http://user:{SECRET}@proxy.example:3128"


def printed(*commands):
    runs = [onebit(*command.split(), *more) for command in commands for more in ((), ("--json",))]
    return "".join(each.stdout + each.stderr for each in runs)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("--api-key X -Y2abcdef -c 1", "--api-key *** *** -c 1"),
        ("--proxy u:X@host -eHF_TOKEN=X", "--proxy ***@host -eHF_TOKEN=***"),
        (
            "-H 'x-api-key: X' -H 'Authorization: Basic X'",
            "-H 'x-api-key: ***' -H 'Authorization: Basic ***'",
        ),
        ("""--json '{"env":{"A_TOKEN":"X"}}'""", """--json '{"env":{"A_TOKEN":"***"}}'"""),
        ("--hf-token=X -hft X", "--hf-token=*** -hft ***"),
        ("-e HF_TOKEN=X --env=PGPASSWORD=X", "-e HF_TOKEN=*** --env=PGPASSWORD=***"),
        (
            "--url https://X@host/a --other=http://u:X/Y@host",
            "--url https://***@host/a --other=http://***@host",
        ),
        ("--url http://host/?a=1&api_key=X&b=2", "--url http://host/?a=1&api_key=***&b=2"),
        ("-e all_proxy=u:X@host:1", "-e all_proxy=***@host:1"),
        ("-ot per_layer_token_embd=CPU", None),
        ("--header 'Authorization: Bearer X'", "--header 'Authorization: Bearer ***'"),
        ("""-c 'cd; A_TOKEN=X run --token "X Y" -v'""", "-c 'cd; A_TOKEN=*** run --token *** -v'"),
        (
            "--max-tokens 5 --api-key-file f --kv a.add_bos_token=bool:false image:1@sha256:a http://h/m@1",
            None,
        ),
    ],
)
def test_a_command_is_shown_without_its_secrets_and_with_all_else(given, shown):
    assert call("engine", "add", "e", "--kind", "openai", "--command", f"env {{port}} {given}")[0] == 0
    assert call("engine", "list")[1]["engines"][0]["command"][2:] == shlex.split(shown or given)


def test_a_secret_in_a_command_or_a_variable_is_in_no_output_and_no_log(tiny, tmp_path, home):
    server = chat_server(tmp_path / "other")
    # Like vLLM, this one prints its arguments and then starts.
    wrapper = tmp_path / "wrapper"
    wrapper.write_text(
        f'#!/bin/sh\necho "given: $2, $HTTPS_PROXY" | tee {tmp_path}/got\nshift 2\nexec {server} "$@"\n'
    )
    wrapper.chmod(0o755)
    line = f"{wrapper} --api-key {SECRET} --host {{host}} --port {{port}} --model {{model}} --max-ctx {{ctx}}"
    onebit("engine", "add", "other", "--kind", "openai", "--command", line)
    said = onebit("config", "set", "env", PROXY).stdout
    onebit("profile", "save", "p", tiny, "--engine", "other", "--env", PROXY)
    onebit("profile", "save", "q", "--profile", "p", "--", "--token", "one", f"a&{SECRET}")
    said += printed("plan --profile q", "engine list", "profile show q", "config get", "config get env")
    with serving("--profile", "p") as running:
        said += printed("status")
    log = running.instance.log.read_text()
    assert "given: ***, http://***@proxy" in log and SECRET not in said + log
    assert (tmp_path / "got").read_text().count(SECRET) == 2
    assert {(home / name).stat().st_mode & 0o777 for name in ("config.yaml", "profiles/p.yaml")} == {0o600}


def test_a_report_holds_no_secret(tiny, tmp_path, home):
    setup = (
        tiny,
        "--llama-server",
        faulty.program(tmp_path),
        "--device",
        "cpu",
        "-np",
        1,
        "-c",
        512,
        "--env",
        PROXY,
    )
    short = ("--depth", 32, "--tokens", 4, "--concurrency", 1, "--json")
    lane = ("--lanes", "greedy", "--prompts", "cold", "--repeats", 1)
    passed = ("--", "--connect-code", SECRET)
    report = onebit("bench", *setup, *short, *lane, *passed).stdout
    tuned = onebit("tune", *setup, *short, "--budget", "1ms", *passed).stdout
    files = "".join(path.read_text() for path in home.glob("state/reports/*/*"))
    assert "***@proxy.example" in files and SECRET not in report + tuned + files
