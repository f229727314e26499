"""Planning in the test's own process, through the real command line."""

import contextlib
import io
import json

from onebit.cli.main import run


def call(*args):
    """The exit code and the JSON of a command."""
    words = list(map(str, args))
    words.insert(words.index("--") if "--" in words else len(words), "--json")
    out = io.StringIO()
    with contextlib.redirect_stdout(out):
        code = run(words)
    return code, json.loads(out.getvalue())


def plan(*args):
    code, found = call("plan", *args)
    assert code == 0, found
    return found


def refusal(expected, *args, command="plan"):
    code, found = call(command, *args)
    assert code == expected, found
    assert found["error"]["hint"]
    return f"{found['error']['message']} {found['error']['hint']}"


def value(planned, *names):
    """The value of a flag that appears exactly once; None if it does not appear."""
    argv = planned["argv"] if isinstance(planned, dict) else planned
    found = [argv[at + 1] for at, word in enumerate(argv) if word in names]
    assert len(found) <= 1, argv
    return found[0] if found else None


def warned(planned):
    return {each["id"] for each in planned["warnings"]}


def write_profile(home, name, text):
    path = home / "profiles" / f"{name}.yaml"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path
