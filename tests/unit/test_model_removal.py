"""`onebit models remove`."""

import pytest
from huggingface_hub import scan_cache_dir
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

from onebit.cli.main import run
from tests.support import headers
from tests.support.planning import refusal, succeeds, write_profile


def removed(name):
    return succeeds("models", "remove", name, "--yes")


@pytest.fixture
def cached(tmp_path):
    """Puts a file in the hub's cache, as a link to a blob."""
    repository = tmp_path / "hf/hub/models--org--M-GGUF"

    def cached(name, blob, revision="a" * 40):
        link = repository / "snapshots" / revision / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(headers.model(repository / "blobs" / blob))
        return link

    return cached


def test_nothing_goes_without_a_yes(home, monkeypatch):
    model = headers.model(home / "models/m.gguf")
    assert "--yes" in refusal(2, "remove", "m", command="models")
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("typer.confirm", lambda question, default, err: default)
    assert "not been deleted" in refusal(2, "remove", "m", command="models") and model.exists()


def test_all_shards_go_and_the_profiles_that_name_them_are_pointed_out(home, capsys):
    for number in (1, 2):
        headers.model(home / f"models/m-0000{number}-of-00002.gguf")
    other = headers.model(home / "models/other.gguf")
    write_profile(home, "work", "model: m")
    assert run(["models", "remove", "m", "--yes"]) == 0
    assert "model in profile work" in capsys.readouterr().err
    assert list(other.parent.iterdir()) == [other]


def test_of_a_link_only_the_link_goes(home, tiny):
    (home / "models").mkdir()
    (home / "models/link.gguf").symlink_to(tiny)
    assert removed("link")["freed_bytes"] == 0 and tiny.exists() and not any((home / "models").iterdir())


def test_only_what_the_library_lists_can_go(tiny, cached):
    link = cached("M-Q4_K_M.gguf", "one")
    for name, said in ((tiny, "not in the library"), ("org/M-GGUF", "no file or model")):
        assert said in refusal(2, "remove", name, "--yes", command="models")
    assert tiny.exists() and link.exists()


def test_the_hubs_cache_stays_whole_and_the_projector_goes_with_the_last_model(tmp_path, cached):
    size = cached("M-Q4_K_M.gguf", "old").stat().st_size
    cached("M-Q4_K_M.gguf", "new", revision="b" * 40)
    cached("Q8_0/M-Q8_0.gguf", "large")
    projector = cached("mmproj-F16.gguf", "projector")
    assert removed("org/M-GGUF:Q4_K_M")["freed_bytes"] == 2 * size
    cache = scan_cache_dir(tmp_path / "hf/hub")
    assert (cache.size_on_disk, cache.warnings) == (2 * size, []) and projector.exists()
    assert removed("org/M-GGUF:Q8_0")["freed_bytes"] == 2 * size
    assert not any((tmp_path / "hf/hub").iterdir())


def test_a_blob_that_another_file_needs_stays(cached):
    cached("M-Q4_K_M.gguf", "same")
    twin = cached("M-latest.gguf", "same")
    assert removed("org/M-GGUF:Q4_K_M")["freed_bytes"] == 0 and twin.exists()


def test_what_lies_in_the_hubs_shared_store_is_freed_with_its_last_user(tmp_path):
    cache, names = tmp_path / "hf/hub", ("org/A-GGUF", "org/B-GGUF")
    for name in names:
        repository = cache / f"models--{name.replace('/', '--')}"
        blob = headers.model(repository / "blobs/etag")
        size, link = blob.stat().st_size, repository / "snapshots" / ("a" * 40) / "M-Q4_K_M.gguf"
        link.parent.mkdir(parents=True)
        link.symlink_to("../../blobs/etag")
        assert publish_blob_to_shared_store(
            blob_path=str(blob), xet_hash="f" * 64, cache_dir=cache, expected_size=size
        )
    assert removed(f"{names[0]}:Q4_K_M")["freed_bytes"] == 0 and link.exists()
    assert size <= removed(f"{names[1]}:Q4_K_M")["freed_bytes"] < size + 100
    left = scan_cache_dir(cache)
    assert (left.size_on_disk, left.warnings, left.repos) == (0, [], frozenset())
