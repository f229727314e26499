"""Planning in the test's own process, through the real command line or from facts."""

import contextlib
import io
import json
from pathlib import Path

from onebit.cli.main import run
from onebit.config.devices import device_profile
from onebit.config.layers import Layer, Stack, derived
from onebit.engines.llama.planning import planner
from onebit.engines.llama.planning.facts import EngineFacts, Facts
from onebit.host.machine import Machine
from tests.support.suggestions import check_suggestions


def facts_for(model, gpus=(), ram=64, args=(), draft=None, projector=None, **settings):
    """For the planner alone, which may choose among `gpus`. `ram` is in GiB."""
    layer = Layer(
        derived("test"), {**settings, "args": tuple(args.split() if isinstance(args, str) else args)}
    )
    device, machine = device_profile("vulkan" if gpus else "cpu"), Machine(int(ram * (1 << 30)))
    return Facts(
        "m",
        Stack((layer,)),
        device,
        "",
        EngineFacts(Path("/llama-server"), family="upstream", pin="upstream"),
        machine,
        model,
        tuple(gpus),
        draft,
        projector,
        may_choose_gpus=True,
    )


def plan_for(model, gpus=(), **more):
    return planner.plan(facts_for(model, gpus, **more))


def call(*args):
    """The exit code and the JSON of a command."""
    words = list(map(str, args))
    words.insert(words.index("--") if "--" in words else len(words), "--json")
    out = io.StringIO()
    with contextlib.redirect_stdout(out):
        code = run(words)
    return code, json.loads(out.getvalue())


def succeeds(*args):
    code, found = call(*args)
    assert code == 0, found
    return found


def plan(*args):
    return succeeds("plan", *args)


def refusal(expected, *args, command="plan"):
    code, found = call(command, *args)
    assert code == expected, found
    assert found["error"]["hint"]
    check_suggestions(found["error"]["hint"])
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
