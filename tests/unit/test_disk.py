"""`onebit disk`: what it counts, and what pruning takes and spares."""

import pytest

from onebit.builds import store, trees
from onebit.cli import output
from onebit.host import instances
from tests.support import headers, projects
from tests.support.planning import call, refusal, succeeds, write_profile


def built(name, size=1000, folder=None, current=False, family="upstream"):
    tree = store.root() / "builds" / f"cpu-{folder or name}"
    projects.write(tree, {"build/bin/llama-server": "x" * size, trees.FINISHED: ""}, 0o755)
    record = store.EngineRecord(name, tree / "build/bin/llama-server", family=family, recipe=folder or name)
    store.save_engine(record, make_current=current)
    return tree


@pytest.fixture
def history():
    """Three engines that were current in turn."""
    return [built(name, current=True) for name in ("oldest", "previous", "current")]


def pruned(*options):
    done = succeeds("disk", "prune", *options)
    return {each["name"] for each in done["items"]}


def test_each_part_is_counted_once(home, tmp_path):
    built("a", 3000)
    built("twin", 3000, folder="a")
    store.save_engine(store.EngineRecord("own", projects.write(tmp_path, {"server": "x" * 50}) / "server"))
    model = headers.model(home / "models/m.gguf")
    files = {"sources/a.tar.gz": "x" * 200, "sources/b.git/objects/c": "x" * 30, "slots/k-0.slot": "x" * 70}
    projects.write(home / "cache", files)
    projects.write(tmp_path / "hf/hub", {"models--a--b/blobs/c.incomplete": "x" * 9})
    sizes = {"engine": 3000, "source": 230, "model": model.stat().st_size, "download": 9, "kept cache": 70}
    report = call("disk")[1]
    assert (report["bytes_by_kind"], report["total_bytes"]) == (sizes, sum(sizes.values()))


def test_pruning_asks_first_and_leaves_the_current_engine_and_the_next_rollback(history):
    assert "--yes" in refusal(2, "prune", command="disk")
    assert pruned("--dry-run") == {"oldest"} and history[0].exists()
    assert call("disk", "prune", "--yes")[1]["freed_bytes"] == 1000
    assert [tree.exists() for tree in history] == [False, True, True]
    assert store.names() == ["current", "previous"] and store.rollback() == {"cpu": "previous"}


def test_an_engine_that_settings_lead_to_or_that_the_user_built_stays(history, home, tmp_path):
    built("named")
    built("fork", family="strix-halo")
    write_profile(home, "a", "engine: named")
    write_profile(home, "b", f"llama_server: {history[0]}/build/bin")
    write_profile(home, "c", "family: strix-halo")
    store.save_engine(store.EngineRecord("own", tmp_path / "server"))
    assert pruned("--yes") == set()


def test_no_engine_goes_while_a_profile_that_may_name_it_has_a_mistake(history, home):
    write_profile(home, "a", "engine: oldest\nparalel: 2")
    assert pruned("--yes") == set()


def test_an_engine_stays_while_it_runs_or_a_server_may_load_it_again(history, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trees, "processes_in", lambda tree: [7] if tree == history[0] else [])
        assert pruned("--yes") == set()
    plan = {"engine": {"path": str(history[0] / "build/bin/llama-server")}}
    monkeypatch.setattr(instances, "running", lambda: [instances.Instance(7, None, 8000, "", "")])
    monkeypatch.setattr(instances.Instance, "status", lambda _: {"models": [{"plan": plan}]})
    assert pruned("--yes") == set()


def test_an_engine_that_becomes_current_during_the_question_stays(history, monkeypatch):
    monkeypatch.setattr(output, "confirm", lambda *_, **__: bool(store.use_engine("oldest")))
    assert pruned() == set() and all(tree.exists() for tree in history)


def test_a_folder_that_the_current_engine_shares_is_not_freed():
    tree = built("z", current=True)
    built("a", folder="z")
    assert call("disk", "prune", "--yes")[1]["freed_bytes"] == 0
    assert store.names() == ["z"] and tree.exists()


def test_an_unfinished_build_goes_unless_it_is_under_way():
    tree = projects.write(store.root() / "builds/hip-abc", {"src/a.c": "x"})
    with trees.lock("abc"):
        assert pruned("--yes") == set()
    assert pruned("--yes") == {"hip-abc"} and not tree.exists()


def test_no_engine_goes_while_a_record_is_damaged(history):
    (store.root() / "records/previous.json").write_text("{")
    assert pruned("--yes") == set()


def test_sources_and_kept_caches_go_only_when_asked_for_and_models_never(home):
    model = headers.model(home / "models/m.gguf")
    projects.write(home / "cache", {"sources/a.tar.gz": "x", "sources/b.git/c": "x", "slots/k-0.slot": "x"})
    assert pruned("--yes") == set()
    assert pruned("--yes", "--sources") == {"a.tar.gz", "b.git"}
    assert pruned("--yes", "--sources", "--caches") == {"conversations"}
    assert list((home / "cache/slots").iterdir()) == [] and model.exists()
