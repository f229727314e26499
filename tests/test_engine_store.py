"""`onebit engine`, and which engine is current."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from onebit.config.hashing import sha256_file
from onebit.engines import store
from onebit.errors import UsageError
from tests import projects
from tests.cli import onebit, onebit_json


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


def test_real_engines_are_added_and_the_stable_folder_follows_the_current_one(engine, old_engine):
    def version():
        said = subprocess.run(
            [folder / "llama-server", "--version"], capture_output=True, text=True, timeout=60
        )
        return said.stdout + said.stderr

    added = onebit_json("engine", "add", "old", "--binary", old_engine.parent)
    # conda-forge's CPU package has the Vulkan back end too.
    assert added["devices"] == added["current_for"] == ["vulkan", "cpu"] and added["family"] is None
    assert added["hashes"]["llama-server"] == sha256_file(old_engine)
    assert any("libggml" in name for name in added["hashes"])
    onebit("engine", "add", "new", "--binary", engine, "--family", "upstream")
    folder = Path(onebit("engine", "path").stdout.strip())
    assert "3c585b3" in version()
    onebit("engine", "use", "new")
    assert onebit_json("engine", "path")["path"] == str(folder) and "f5e6915" in version()
    assert store.engine_with_binary(folder / "llama-server").family == "upstream"
    assert onebit_json("engine", "rollback")["current"]["cpu"] == "old" and "3c585b3" in version()
    onebit("engine", "use", "new")
    assert onebit_json("engine", "use", "old")["current"] == {"vulkan": "old", "cpu": "old"}
    onebit("engine", "remove", "new")
    assert engine.exists() and store.names() == ["old"]


def test_add_learns_the_devices_from_the_binary(binary):
    added = onebit_json("engine", "add", "fork", "--binary", binary("fork", "Vulkan0", "HRX0"))
    assert added["devices"] == added["current_for"] == ["hrx", "vulkan", "cpu"]
    folder = onebit("engine", "path", "--device", "HRX").stdout.strip()
    assert projects.answer_of(Path(folder, "llama-server")) == "fork"
    assert "unknown" in onebit("engine", "list").stdout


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


def test_with_a_gpu_the_stable_folder_holds_the_gpus_engine(save, tmp_path):
    projects.with_gpu(tmp_path / "sysroot", "0x1586")
    save("plain", "cpu")
    save("vk", "vulkan", "cpu")
    assert "cpu keeps plain" in onebit("engine", "use", "vk").stderr
    assert projects.answer_of(Path(onebit("engine", "path").stdout.strip(), "llama-server")) == "vk"


def test_removing_the_current_engine_needs_consent_and_falls_back(save):
    for name in "bac":
        save(name, "cpu", current=True)
    assert "--yes" in onebit("engine", "remove", "c", code=2).stderr
    assert onebit_json("engine", "remove", "c", "--yes") == {"current": {"cpu": "a"}}
    onebit("engine", "remove", "b")
    assert "no earlier engine" in onebit("engine", "rollback", code=2).stderr
    onebit("engine", "remove", "a", "--yes")
    assert "onebit build" in onebit("engine", "path", code=4).stderr
    assert not (store.stable_folder() / "llama-server").is_symlink()


def test_mistakes_are_named_and_change_nothing(save, binary, tmp_path):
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
        assert said in onebit("engine", *args, code=code).stderr
    assert store.names() == ["gone", "main"] and store.current_names() == {"cpu": "main"}


@pytest.mark.parametrize("text", ["{", '{"format": 1, "binary": 3}', '{"format": 2}'])
def test_one_unreadable_record_blocks_no_other(save, text):
    save("bad", "cpu")
    save("good", "cpu")
    (store.root() / "records/bad.json").write_text(text)
    listed = onebit("engine", "list", "--json")
    assert [each["name"] for each in json.loads(listed.stdout)["engines"]] == ["good"]
    assert "bad.json" in listed.stderr
    onebit("engine", "use", "good")
    onebit("engine", "remove", "bad")
    assert store.names() == ["good"]


def test_changes_at_once_are_all_kept(binary):
    records = [store.EngineRecord(f"e{number}", binary(f"e{number}")) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda record: store.save_engine(record, True), records))
    seen = {store.current_names()["cpu"], *(store.rollback()["cpu"] for _ in range(7))}
    assert seen == {record.name for record in records} and store.list_engines() == records


def test_reading_writes_nothing(home):
    assert (store.list_engines(), store.current_engine("cpu")) == ([], None)
    assert onebit_json("engine", "list") == {"engines": []} and list(home.iterdir()) == []
