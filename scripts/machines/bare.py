"""Follow the README on a minimal Debian that holds only what it asks for, as a user who is not root.

`make run` must serve, and so must `onebit run` after pipx has installed it. With the packages that `doctor`
names, a Vulkan build must get through its nested project. `make test` must set itself up, with no conda and
no way to install packages.
"""

import json
import shutil
import subprocess
import time
from pathlib import Path

from scripts import testbed
from scripts.machines.debian import CHECKOUT, Root, arguments, demand, first_answer, make_root, step
from tests.support.serving import free_port

_README_ASKS_FOR = ("python3", "python3-venv", "git", "make", "g++", "pipx")
_ONEBIT = "onebit/.venv/bin/onebit"
# Tests on the real engine, and tests that need a system package.
_TESTS = ("tests/real/test_load_failures.py", "tests/process/test_unit_text.py")


def newcomer(root: Root) -> Root:
    step("Clone the last commit into an empty home")
    shutil.rmtree(root.path("/home/newcomer"), ignore_errors=True)
    user = root.user("newcomer", 1000)
    bundle = user.path("/tmp/onebit.bundle")
    subprocess.run(["git", "-C", CHECKOUT, "bundle", "create", "--quiet", bundle, "HEAD"], check=True)
    user.run(
        "git",
        "-c",
        "advice.detachedHead=false",
        "-c",
        "init.defaultBranch=main",
        "clone",
        "--quiet",
        "/tmp/onebit.bundle",
        "onebit",
    )
    return user


def borrow_engine(user: Root) -> dict[str, str]:
    """Puts this machine's build of the pin in the user's store. Returns what makes the tests use it too."""
    step("Copy this machine's CPU engine in, so that none is compiled")
    store = testbed.FOLDER / "home/engines"
    inside = user.copy_in(store, f"{user.home}/.local/share/onebit/engines")
    return {"ONEBIT_TEST_ENGINE": str(inside / testbed.pinned_engine().relative_to(store))}


def check_make_run(user: Root) -> None:
    step("make run")
    port = free_port()
    with user.running("make", "-C", "onebit", "run", f"ARGS=--port {port}") as server:
        answer = first_answer(server, port, "What is the capital of France?", minutes=90)
    demand(answer, f"make run serves, and answers {answer!r}")


def check_pipx(user: Root) -> None:
    step("pipx install, and onebit run")
    user.run("env", "--chdir=onebit", "pipx", "install", ".[run]")
    onebit, port = f"{user.home}/.local/bin/onebit", str(free_port())
    demand("Coding agent" in user.capture(onebit, "pull").stdout, "pull lists models")
    done = user.capture(onebit, "run", "--port", port, "What is the capital of France?")
    user.run(onebit, "stop", "--port", port)
    demand("Paris" in done.stdout, f"onebit run answers {done.stdout[:80]!r}")


def _nested_project_is_built(logs: Path) -> bool:
    return any("Completed 'vulkan-shaders-gen'" in log.read_text() for log in logs.glob("vulkan-*.log"))


def check_vulkan(root: Root, user: Root, whole: bool) -> None:
    step("Install what doctor names, and build for Vulkan")
    checks = json.loads(user.capture(_ONEBIT, "doctor", "--json").stdout)["checks"]
    fix = next(each["fix"] for each in checks if each["name"] == "toolchain vulkan")
    if fix:  # Empty in a root that has been used before.
        demand(fix.startswith("sudo apt-get install ") and "\n" not in fix, f"doctor says: {fix}")
        root.run("apt-get", "-qq", "update")
        root.run(
            *fix.split()[1:], "-qq", "--no-install-recommends", env={"DEBIAN_FRONTEND": "noninteractive"}
        )
    if whole:
        user.run(_ONEBIT, "build", "--device", "vulkan", hours=4)
    logs = user.path(f"{user.home}/.local/state/onebit/builds")
    with user.running(_ONEBIT, "build", "--device", "vulkan") as build:
        while build.poll() is None and not _nested_project_is_built(logs):
            time.sleep(1)
    demand(_nested_project_is_built(logs), "the Vulkan build gets through its nested project")


def check_test_setup(user: Root, variables: dict[str, str]) -> None:
    """The steps of `make test` that set it up, and a few tests."""
    user.run("make", "-C", "onebit", ".venv/.has-dev")
    python = ("env", "--chdir=onebit", ".venv/bin/python", "-m")
    user.run(*python, "scripts.testbed", env=variables)
    user.run(*python, "pytest", *_TESTS, env=variables)


def main() -> None:
    parser = arguments(__doc__, "bare")
    parser.add_argument("--suite", default="trixie", help="Debian's release, for a new root.")
    parser.add_argument(
        "--quick",
        action="store_true",
        help="Compile no CPU engine, stop the Vulkan build after its nested project, and run only a few tests.",
    )
    given = parser.parse_args()
    root = make_root(given.root, given.suite, _README_ASKS_FOR)
    user = newcomer(root)
    variables = borrow_engine(user) if given.quick else {}
    check_make_run(user)
    check_pipx(user)
    check_vulkan(root, user, whole=not given.quick)
    step("make test")
    if given.quick:
        check_test_setup(user, variables)
    else:
        user.run("make", "-C", "onebit", "test", hours=3)


if __name__ == "__main__":
    main()
