"""Profiles a, b and c, of 1 GiB each, on one stand-in engine."""

from tests.support import headers
from tests.support.planning import write_profile
from tests.support.standin import standin

BOTH = ("--profile", "a", "--profile", "b")


def three_profiles(folder, home):
    binary = standin(folder / "engine")
    (home / "config.yaml").write_text(f"llama_server: {binary}\ndevice: cpu\nctx_size: 1k\ncache_ram: 0\n")
    for name in "abc":
        model = headers.model(folder / f"{name}.gguf", gib=1)
        write_profile(home, name, f"model: {model}\nenv: {{WHICH: {name}}}\n")
    return binary


def add(home, name, text):
    with (home / "profiles" / f"{name}.yaml").open("a") as file:
        file.write(f"{text}\n")


def states(server):
    return {each["name"]: each["state"] for each in server.status()["models"]}
