"""`onebit build` on a stand-in project, with real git, CMake and Ninja."""

import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from onebit.builds import store, trees
from onebit.builds.steps import Runner
from onebit.config.files import sha256_file
from tests.support import projects
from tests.support.cli import ONEBIT, onebit, onebit_json
from tests.support.projects import answer_of
from tests.support.serving import alive, until


@pytest.fixture(autouse=True)
def _isolated(home, tmp_path, monkeypatch):
    projects.isolate(tmp_path, monkeypatch)


@pytest.fixture
def tree(tmp_path):
    return projects.project(tmp_path / "my llama é")


def build(tree, *args, **options):
    return onebit_json("build", "--device", "cpu", "--source", tree, *args, **options)


def current_answer():
    return answer_of(store.stable_folder() / "llama-server")


def test_a_build_is_recorded_and_the_next_does_nothing(tree):
    before = sorted(tree.rglob("*"))
    first = build(tree)
    binary = Path(first["binary"])
    assert (first["compiled"], first["current_for"], first["family"]) == (True, ["cpu"], None)
    assert first["hashes"] == {
        name: sha256_file(binary.with_name(name)) for name in ("libggml.so", "llama-server", "rpc-server")
    }
    assert (first["rpc_protocol"], first["source"]) == ([3, 6, 1], str(tree))
    assert first["options"]["GGML_RPC"] == "ON" and first["compiler"]
    assert sorted(tree.rglob("*")) == before

    made = binary.stat().st_mtime_ns
    projects.write(tree, {"build/CMakeCache.txt": "", "models/big.gguf": "", ".git": "gitdir: ../gone"})
    assert build(tree) == first | {"compiled": False}
    assert build(tree, "--name", "twin", "--family", "HRX")["binary"] == str(binary)
    assert store.get_engine("twin").family == "hrx" and binary.stat().st_mtime_ns == made


def test_a_new_build_becomes_current_but_a_named_one_does_not(tree):
    first = build(tree)
    projects.write(tree, projects.answering("two"))
    assert build(tree, "--name", "candidate")["current_for"] == []
    assert current_answer() == "one"

    replaced = store.get_engine("candidate").binary
    projects.write(tree, projects.answering("three"))
    assert answer_of(build(tree, "--name", "candidate")["binary"]) == "three"
    assert not replaced.exists()
    assert "is the current engine" in build(tree, "--name", first["name"], code=2)["error"]["message"]

    assert "rollback" in onebit("build", "--source", tree).stderr
    assert current_answer() == "three"
    onebit("engine", "rollback")
    assert current_answer() == "one"


def test_patches_apply_in_order_even_inside_another_repository(tree, tmp_path):
    projects.git(tmp_path, "init")
    first = projects.patch(tmp_path / "a.patch", "one", "two")
    second = projects.patch(tmp_path / "b c.patch", "two", "three")
    built = build(tree, "--patch", first, "--patch", second, env={"GIT_DIR": str(tmp_path / ".git")})
    assert answer_of(built["binary"]) == "three"
    assert built["patches"] == [{"name": path.name, "sha256": sha256_file(path)} for path in (first, second)]

    (tmp_path / "empty.patch").write_text("not a patch\n")
    for wrong in (second, tmp_path / "empty.patch"):
        assert f"Applying {wrong.name} failed" in build(tree, "--patch", wrong, code=4)["error"]["message"]
    assert store.names() == [built["name"]] and "one" in (tree / "answer.c").read_text()


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"answer.c": "#warning first\n#error no such kernel\n"}, "no such kernel"),
        ({"answer.c": "int other;\n"}, "undefined reference"),
        ({"CMakeLists.txt": projects.CMAKE + 'message(FATAL_ERROR "needs libfoo")\n'}, "needs libfoo"),
        (
            {"CMakeLists.txt": "cmake_minimum_required(VERSION 3.19)\nproject(x NONE)\n"},
            "no llama-server target",
        ),
        ({"server.c": "int main(void) { return 9; }\n"}, "does not run"),
    ],
)
def test_a_failed_build_shows_its_cause_and_harms_nothing(tree, home, files, cause):
    onebit("engine", "add", "mine", "--binary", script(home / "mine"))
    error = build(projects.write(tree, files), code=4)["error"]
    assert cause in error["message"]
    assert "-DGGML_RPC=ON" in next((home / "state/builds").iterdir()).read_text()
    assert store.names() == ["mine"] and store.current_names() == {"cpu": "mine"}


def script(folder):
    return projects.write(folder, {"llama-server": "#!/bin/sh\necho --host --ctx-size\n"}, 0o755)


@contextmanager
def held_up(tree, tmp_path):
    """A build that has compiled its library and waits there until the file `go` appears."""
    gate = f"""echo $$ > "{tmp_path}/waiting"
for _ in $(seq 2400); do [ -e "{tmp_path}/go" ] && exit 0; sleep 0.05; done; exit 1
"""
    projects.write(tree, {"gate.sh": gate} | projects.answering("two"))
    with subprocess.Popen([ONEBIT, "build", "--source", tree], stderr=subprocess.PIPE, text=True) as process:
        try:
            waiting = tmp_path / "waiting"
            until(lambda: process.poll() is not None or (waiting.exists() and waiting.read_text()), 120)
            assert process.poll() is None
            yield process
        finally:
            (tmp_path / "go").touch()
            process.communicate(timeout=120)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_build_resumes(tree, tmp_path, home, number):
    with held_up(tree, tmp_path) as process:
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        process.wait(60)
        if number != signal.SIGKILL:
            assert process.returncode == 130 and "resumes" in process.stderr.read()
            until(lambda: not any(alive(each.pid) for each in family), what="the build's commands to end")
    until(lambda: not any(alive(each.pid) for each in family), what="the orphaned commands to end")
    assert store.names() == []
    library = next(home.glob("engines/builds/*/build/bin/libggml.so"))
    made = library.stat().st_mtime_ns
    assert "Resuming" in onebit("build", "--source", tree).stderr
    assert current_answer() == "two" and library.stat().st_mtime_ns == made


def test_a_build_that_races_another_backs_off(tree, tmp_path):
    build(tree)
    with held_up(tree, tmp_path) as process:
        assert "already running" in build(tree, code=5)["error"]["message"]
        assert build(projects.project(tmp_path / "other", "other"), "--name", "other")["compiled"]
        assert current_answer() == "one"
    assert process.returncode == 0 and current_answer() == "two"


def test_a_damaged_engine_is_rebuilt_beside_the_one_that_runs(tree):
    old = Path(build(tree)["binary"])
    with subprocess.Popen([old, "--wait"]) as running:
        try:
            old.with_name("rpc-server").write_text("damaged")
            new = build(tree)
            assert new["compiled"] and new["binary"] != str(old) and answer_of(old) == "one"
            assert trees.changed_files(store.current_engine("cpu")) == []
        finally:
            running.kill()
    build(tree)
    assert not old.exists()


def test_remove_spares_a_running_or_shared_build(tree):
    binary = Path(build(tree, "--name", "a")["binary"])
    build(tree, "--name", "b")
    with subprocess.Popen([binary, "--wait"]) as running:
        try:
            onebit("engine", "remove", "b")
            assert str(running.pid) in onebit("engine", "remove", "a", "--yes", code=5).stderr
        finally:
            running.kill()
    assert answer_of(binary) == "one"
    onebit("engine", "remove", "a", "--yes")
    assert list((store.root() / "builds").iterdir()) == []


def test_all_that_is_missing_is_named_at_once(tmp_path, home):
    bare = {"PATH": str(tmp_path / "nothing")}
    error = onebit_json("build", "--device", "hrx", "--pin", "hrx", env=bare, code=4)["error"]
    for name in (
        "git",
        "C++ compiler",
        "glslc",
        "Vulkan headers",
        "Vulkan loader",
        "SPIRV-Headers",
        "TheRock",
    ):
        assert name in error["message"] and name in error["hint"]
    assert "CXX is /gone" in onebit("build", env={"CXX": "/gone"}, code=4).stderr
    assert list(home.iterdir()) == []


def test_a_silent_command_is_stopped_and_credentials_stay_out_of_the_log(tmp_path):
    runner = Runner(tmp_path / "log", watcher=None)
    code = "import time; print('https://me:secret@host/x', flush=True); time.sleep(60)"
    result = runner.run(sys.executable, "-c", code, idle_timeout=3)
    assert result.status is None and "no progress" in result.cause
    assert "https://host/x" in runner.log.read_text() and "secret" not in runner.log.read_text()
