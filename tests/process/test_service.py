"""`onebit service`: what it writes, refuses and removes. No manager is spoken to."""

import json
import os
import pwd
import subprocess
import sys
from pathlib import Path

import pytest

from onebit.manage.service import environment
from tests.support.cli import ONEBIT, onebit, onebit_json
from tests.support.desktop import awkward_setup, command_of, environment_of, recorder, verified, write_profile
from tests.support.planning import call, refusal
from tests.support.standin import standin


@pytest.fixture
def settings(tmp_path, monkeypatch, tiny):
    return awkward_setup(tmp_path, monkeypatch, standin(tmp_path / "engine"), tiny)


@pytest.fixture
def folder():
    return Path.home() / ".config/systemd/user"


@pytest.mark.parametrize(
    ("change", "code", "cause"),
    [
        ({"model": "/nowhere/a.gguf"}, 2, "/nowhere/a.gguf"),
        ({"ctx_size": 2_000_000_000}, 3, "GiB"),
        ({"host": "0.0.0.0"}, None, "key"),
    ],
)
def test_install_refuses_what_cannot_start(settings, folder, change, code, cause):
    write_profile("chat", **settings | change)
    # A key in this shell does not reach the unit, so it must not make the plan pass.
    done = onebit("service", "install", "chat", code=code, env={"ONEBIT_API_KEY": "shell-secret"})
    assert done.returncode in (2, 3)
    assert cause in done.stderr
    assert not folder.exists()


def test_install_refuses_a_home_that_cannot_take_logs(home):
    (home / "state").touch()
    assert "cannot write its logs" in onebit("service", "install", code=2).stderr


def test_files_that_are_not_as_onebit_wrote_them_are_kept(settings, folder, tmp_path):
    write_profile("chat", **settings)
    path = folder / "onebit-chat.service"
    for _ in range(2):
        assert call("service", "install", "chat")[0] == 0
    assert {path.name: path.read_text()} == call("service", "print", "chat")[1]["files"]
    for content, cause in ((path.read_text() + "Nice=5\n", "edited"), ("[Unit]\n", "not written by onebit")):
        path.write_text(content)
        for verb in ("install", "uninstall"):
            assert cause in refusal(2, verb, "chat", command="service")
        assert path.read_text() == content
    path.rename(tmp_path / "dotfile")
    path.symlink_to(tmp_path / "dotfile")
    assert call("service", "install", "chat", "--force")[0] == 0
    assert "Type=notify" in path.read_text()
    assert (tmp_path / "dotfile").read_text() == "[Unit]\n"


def test_uninstall_stops_disables_and_removes_only_its_own(settings, folder, tmp_path):
    profile = write_profile("chat", **settings)
    calls = recorder(tmp_path / "bin", "systemctl")
    manager = Path(os.environ["XDG_RUNTIME_DIR"], "systemd/private")
    manager.parent.mkdir()
    manager.touch()
    env = {"PATH": str(tmp_path / "bin")}
    onebit("service", "install", "chat", "--socket", env=env)
    (folder / "sockets.target.wants").mkdir()
    (folder / "sockets.target.wants/onebit-chat.socket").symlink_to(folder / "onebit-chat.socket")
    (folder / "onebit-chat.service.d").mkdir()
    (folder / "onebit-chat.service.d/override.conf").write_text("[Service]\nNice=5\n")
    profile.unlink()
    assert "onebit-chat" in onebit("service", "uninstall", "other", code=2, env=env).stderr

    assert len(onebit_json("service", "uninstall", "chat", env=env)["removed"]) == 2
    assert [path.name for path in folder.rglob("*") if not path.is_dir()] == ["override.conf"]
    assert calls() == [
        ["--user", "daemon-reload"],
        ["--user", "stop", "onebit-chat.socket", "onebit-chat.service"],
        ["--user", "daemon-reload"],
    ]


def printed(tmp_path, *args, **options):
    made = onebit_json("service", "print", *args, **options)
    for name, text in made["files"].items():
        (tmp_path / name).write_text(text)
    return made, verified(*(tmp_path / name for name in made["files"]))


@pytest.mark.parametrize(
    ("args", "name", "words"),
    [
        ((), "onebit", ["serve"]),
        (("a", "b", "a"), "onebit-a-b", ["serve", "--profile", "a", "--profile", "b"]),
        (("--all", "--name", "llm.service"), "llm", ["serve", "--all"]),
        (("--worker",), "onebit-worker", ["worker"]),
    ],
)
def test_names_and_commands(tmp_path, args, name, words):
    write_profile("a")
    write_profile("b")
    made, dump = printed(tmp_path, *args)
    assert made["name"] == name
    assert command_of(dump) == [sys.executable, "-P", "-m", "onebit", *words]
    assert f"\nRuntimeDirectory={name}.run\n" in made["files"][f"{name}.service"]


def test_the_unit_carries_what_finds_things_and_no_secret(tmp_path):
    recorder(tmp_path / "bin", "my-server")
    (tmp_path / "my é.yaml").write_text("llama_server: my-server\n")
    kept = {
        "XDG_DATA_HOME": "/data 5%",
        "HSA_OVERRIDE_GFX_VERSION": "11.5.1",
        "GGML_HRX_DISABLE_DISPATCH": "",
    }
    secret = dict.fromkeys(("HF_TOKEN", "AMD_API_KEY", "HTTPS_PROXY"), "secret")
    relative = {"ONEBIT_HOME": "here", "HF_HUB_CACHE": "~/hub", "PATH": f"{tmp_path}/bin:/usr/bin:/unrelated"}
    made, dump = printed(tmp_path, "my é.yaml", env=kept | secret | relative, cwd=tmp_path)
    carried = environment_of(dump)
    assert carried.items() >= kept.items()
    assert carried["ONEBIT_HOME"] == f"{tmp_path}/here"
    assert carried["HF_HUB_CACHE"] == f"{Path.home()}/hub"
    assert carried["PATH"] == f"{tmp_path}/bin:{environment.DEFAULT_PATH}"
    assert command_of(dump)[-1] == f"{tmp_path}/my é.yaml"
    assert "secret" not in json.dumps(made)


def test_a_unit_for_another_user_can_be_printed():
    made = onebit_json("service", "print", "--system", "--run-as", "daemon", env={"ONEBIT_HOME": "/nowhere"})
    text = made["files"]["onebit.service"]
    for line in ("User=daemon", "CapabilityBoundingSet=", "WantedBy=multi-user.target"):
        assert f"\n{line}\n" in text
    assert "Environment=HOME=" not in text


def test_a_unit_finds_ollamas_models_where_the_shell_does(monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", "/srv/ollama")
    assert environment.carried()["OLLAMA_MODELS"] == "/srv/ollama"


def test_another_user_does_not_get_the_callers_own_folders(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    monkeypatch.setenv("HF_HOME", "/srv/hf")
    carried = environment.carried(pwd.getpwnam("nobody"))
    assert carried["HF_HOME"] == "/srv/hf"
    assert not {"XDG_CACHE_HOME", "HOME"} & carried.keys()


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (("missing",), "no profile named"),
        (("--worker", "--socket"), "worker"),
        (("--system",), "--run-as"),
        (("--run-as", "nobody"), "--system"),
        (("--system", "--run-as", "no\nbody"), "no user"),
        (("--name", "../up"), "name of a unit"),
        (("a", "--socket"), "fixed port"),
    ],
)
def test_bad_usage(args, cause):
    write_profile("a", port=0)
    assert cause in refusal(2, "print", *args, command="service")


def test_install_all_says_why_a_profile_will_not_be_served(settings, folder):
    write_profile("chat", **settings)
    write_profile("lost", **settings | {"model": "/nowhere/a.gguf"})
    (warning,) = [
        each for each in onebit_json("service", "install", "--all")["warnings"] if "lost" in str(each)
    ]
    assert "lost will not be served" in warning["message"] and "/nowhere/a.gguf" in warning["message"]
    assert warning["hint"] and (folder / "onebit-all.service").exists()


@pytest.mark.parametrize("installer", ["service", "launcher"])
def test_a_key_that_only_the_shell_has_never_leaves_an_open_server(
    tiny, tmp_path, home, monkeypatch, installer
):
    (home / "profiles").mkdir()
    (home / "profiles/chat.yaml").write_text(
        f"model: {tiny}\ndevice: cpu\nllama_server: {standin(tmp_path / 'e')}"
    )
    monkeypatch.setenv("ONEBIT_API_KEY", "s3cret")
    for verb in ("print", "install"):
        said = refusal(2, verb, "chat", command=installer)
    assert not list(Path.home().rglob("onebit-chat*")) and "s3cret" not in said
    for advice in said.split("`")[1::2]:
        subprocess.run(["sh", "-c", advice.replace("onebit key", f"{ONEBIT} key")], check=True)
    assert call(installer, "install", "chat")[0] == 0
    assert "admin" in (home / "keys.json").read_text()
