"""`onebit engine`, and which engine is current."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from onebit.builds import store
from onebit.cli.main import run
from onebit.errors import UsageError
from tests.support import projects


@pytest.fixture(autouse=True)
def _isolated(home, tmp_path, monkeypatch):
    projects.isolate(tmp_path, monkeypatch)


@pytest.fixture
def binary(tmp_path):
    def make(name, *listed):
        devices = "".join(f"  {each}: A GPU (100 MiB, 90 MiB free)\n" for each in listed)
        said = f"--host --ctx-size\nAvailable devices:\n{devices}"
        text = f"#!/bin/sh\n[ $# = 0 ] && exec echo {name}\necho '{said}'\n"
        return projects.write(tmp_path / "bin s", {name: text}, 0o755) / name

    return make


@pytest.fixture
def save(binary):
    def saving(name, *devices, current=False):
        store.save_engine(store.EngineRecord(name, binary(name), devices=devices), current)

    return saving


@pytest.fixture
def engine_command(capsys):
    """Runs `onebit engine` in this process, demands an exit code, and gives what it printed."""

    def command(*args, code=0):
        assert run(["engine", *map(str, args)]) == code
        return capsys.readouterr()

    return command


def test_add_learns_the_devices_from_the_binary(engine_command, binary):
    added = json.loads(
        engine_command("add", "fork", "--binary", binary("fork", "Vulkan0", "HRX0"), "--json").out
    )
    assert added["devices"] == added["current_for"] == ["hrx", "vulkan", "cpu"]
    folder = engine_command("path", "--device", "HRX").out.strip()
    assert projects.answer_of(Path(folder, "llama-server")) == "fork"
    assert "unknown" in engine_command("list").out


def test_a_switch_leaves_devices_that_have_their_own_engine(save):
    save("fork", "hrx", "vulkan", "cpu")
    save("vk", "vulkan", "cpu", current=True)
    save("fork2", "hrx", "vulkan", "cpu", current=True)
    assert store.current_names() == {"hrx": "fork2", "vulkan": "vk", "cpu": "vk"}
    store.use_engine("fork2", "cpu")
    assert store.rollback("vulkan") == {"vulkan": "fork"}
    assert [store.rollback() for _ in range(3)] == [{"cpu": "vk"}, {"hrx": "fork"}, {"cpu": "fork"}]
    with pytest.raises(UsageError, match="no earlier engine"):
        store.rollback()


def test_with_a_gpu_the_stable_folder_holds_the_gpus_engine(engine_command, save, tmp_path):
    projects.with_gpu(tmp_path / "sysroot", "0x1586")
    save("plain", "cpu")
    save("vk", "vulkan", "cpu")
    assert "cpu keeps plain" in engine_command("use", "vk").err
    assert projects.answer_of(Path(engine_command("path").out.strip(), "llama-server")) == "vk"


def test_removing_the_current_engine_needs_consent_and_falls_back(engine_command, save):
    for name in "bac":
        save(name, "cpu", current=True)
    assert "--yes" in engine_command("remove", "c", code=2).err
    assert json.loads(engine_command("remove", "c", "--yes", "--json").out) == {"current": {"cpu": "a"}}
    engine_command("remove", "b")
    assert "no earlier engine" in engine_command("rollback", code=2).err
    engine_command("remove", "a", "--yes")
    assert "onebit build" in engine_command("path", code=4).err
    assert not (store.stable_folder() / "llama-server").is_symlink()


def test_mistakes_are_named_and_change_nothing(engine_command, save, binary, tmp_path):
    save("main", "cpu")
    save("gone", "cpu")
    store.get_engine("gone").binary.unlink()
    for args, code, said in [
        (["use", "mian"], 2, "Did you mean main"),
        (["remove", "../current"], 2, "no engine named"),
        (["use", "main", "--device", "hip"], 2, "not hip"),
        (["use", "gone"], 4, "is gone"),
        (["add", "main", "--binary", binary("x")], 2, "already"),
        (["add", "a/b", "--binary", binary("x")], 2, "cannot be the name"),
        (["add", "x", "--binary", tmp_path], 2, "not an executable"),
        (["add", "x", "--binary", "true"], 2, "is not a llama-server"),
    ]:
        assert said in engine_command(*args, code=code).err
    assert store.names() == ["gone", "main"] and store.current_names() == {"cpu": "main"}


@pytest.mark.parametrize("text", ["{", '{"format": 1, "binary": 3}', '{"format": 2}'])
def test_one_unreadable_record_blocks_no_other(engine_command, save, text):
    save("bad", "cpu")
    save("good", "cpu")
    (store.root() / "records/bad.json").write_text(text)
    listed = engine_command("list", "--json")
    assert [each["name"] for each in json.loads(listed.out)["engines"]] == ["good"]
    assert "bad.json" in listed.err
    engine_command("use", "good")
    engine_command("remove", "bad")
    assert store.names() == ["good"]


def test_changes_at_once_are_all_kept(binary):
    records = [store.EngineRecord(f"e{number}", binary(f"e{number}")) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda record: store.save_engine(record, True), records))
    seen = {store.current_names()["cpu"], *(store.rollback()["cpu"] for _ in range(7))}
    assert seen == {record.name for record in records} and store.list_engines() == records


def test_reading_writes_nothing(engine_command, home):
    assert (store.list_engines(), store.current_engine("cpu")) == ([], None)
    assert json.loads(engine_command("list", "--json").out) == {"engines": []} and list(home.iterdir()) == []
