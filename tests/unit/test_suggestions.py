"""Every command that a message suggests works when pasted.

Here they are read from the source. In the other tests, the helpers that run onebit check each one that it prints.
"""

import ast
import re
import shlex
from pathlib import Path

import pytest

from onebit.errors import EngineError
from tests.support import headers
from tests.support.planning import call, refusal, value, write_profile
from tests.support.suggestions import fault_of, suggested_in

ROOT = Path(__file__).parents[2]
PLAIN = {r"(\w+\.)?port": "8000", r"(\w+\.)?device": "cpu"}
"""What may go into a command unquoted, since it cannot hold a character that a shell would change. With a sample."""


def _sample(field):
    code = ast.unparse(field.value)
    if code.startswith(("shlex.quote(", "shlex.join(")):
        return "'a b'" if code.startswith("shlex.quote") else "status"
    return next((sample for pattern, sample in PLAIN.items() if re.fullmatch(pattern, code)), f"<{code}>")


def _texts(path):
    if path.suffix != ".py":
        yield re.sub(r"\s+", " ", re.sub(r"(?m)^\s*#.*", "", path.read_text()))
        return
    nodes = list(ast.walk(ast.parse(path.read_text())))
    skipped = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
    skipped |= {id(part) for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in (each for each in nodes if id(each) not in skipped):
        if isinstance(node, ast.JoinedStr):
            yield "".join(
                part.value if isinstance(part, ast.Constant) else _sample(part) for part in node.values
            )
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_every_command_in_a_message_is_whole_and_quoted():
    paths = [*ROOT.glob("onebit/**/*.py"), *ROOT.glob("onebit/**/*.yaml"), *ROOT.glob("profiles/**/*.yaml")]
    found = {(path, command) for path in paths for text in _texts(path) for command in suggested_in(text)}
    faults = [
        f"{path.relative_to(ROOT)}: {each}: {fault}" for path, each in found if (fault := fault_of(each))
    ]
    assert len(found) > 100 and not faults, "\n".join(sorted(faults))


@pytest.mark.parametrize(
    "command",
    [
        "onebit pul",
        "onebit engine use",
        "onebit key",
        "onebit stop --port",
        "onebit serve a b",
        "onebit pull a;b",
        "onebit serve -ctk q8_0",
    ],
)
def test_the_check_finds_a_command_that_would_fail(command):
    assert fault_of(command)


def test_a_suggested_plan_is_of_the_setup_that_failed(home, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise EngineError("It failed.", "See `onebit plan`.")

    model = headers.model(tmp_path / "my models" / "it's $HOME.gguf")
    write_profile(home, "two", "parallel: 2")
    monkeypatch.setattr("onebit.verify.suite.verify_setup", fail)
    typed = (
        model,
        "--profile",
        "two",
        "--no-self-check",
        "--alias",
        "a",
        "--alias",
        "b",
        "--",
        "--temp",
        "0.3",
    )
    (command,) = suggested_in(refusal(4, *typed, command="verify"))
    code, planned = call(*shlex.split(command)[1:])
    assert (code, planned["model"]["path"], planned["aliases"]) == (0, str(model), ["a", "b"])
    assert (planned["slots"], value(planned, "--temp")) == (2, "0.3")


def test_a_secret_is_not_repeated_in_a_suggestion(tiny):
    variables = ("--env", "DB_PASSWORD=correct horse&battery", "--env", "secret_value=horse")
    said = refusal(2, tiny, "--ignore-rule", "nope", *variables, "--", "--api-token", "horse")
    assert "DB_PASSWORD=***" in said and "horse" not in said
