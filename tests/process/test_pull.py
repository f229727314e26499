"""`onebit pull`, against a stand-in hub."""

import random
import subprocess
import threading
import time
from pathlib import Path

import pytest
from huggingface_hub import scan_cache_dir, try_to_load_from_cache

from onebit.cli.main import run
from onebit.models import download
from tests.support.cli import ONEBIT, onebit
from tests.support.hub import serving_hub
from tests.support.planning import refusal, succeeds

REPO = "maker/Model-GGUF"
SHARDS = [f"Q8_0/Model-Q8_0-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
NAMES = ["README.md", "Model-Q4_K_M.gguf", "Model-UD-Q4_K_XL.gguf", *SHARDS]
FILES = {name: random.Random(name).randbytes(300_000) for name in NAMES}


@pytest.fixture
def hub(home, monkeypatch):
    with serving_hub(monkeypatch) as hub:
        hub.repos[REPO] = dict(FILES)
        yield hub


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "hf" / "hub"


def pulled(*args):
    return succeeds("pull", *args)


def test_a_model_lands_in_the_standard_cache_once(hub, cache):
    found = pulled(REPO)
    assert Path(found["path"]).read_bytes() == FILES["Model-Q4_K_M.gguf"]
    assert try_to_load_from_cache(REPO, "Model-Q4_K_M.gguf", cache_dir=cache) == found["path"]
    assert not scan_cache_dir(cache).warnings and found["downloaded_bytes"] == 300_000
    again = onebit("pull", f"hf.co/{REPO}:q4_k_m")
    assert again.stdout.strip() == found["path"] and "already" in again.stderr and len(hub.downloads) == 1


def test_a_name_typed_in_another_case_is_not_downloaded_again(hub):
    hub.repos[REPO.lower()] = hub.repos[REPO]
    assert pulled(REPO)["path"] == pulled(REPO.lower())["path"] and len(hub.downloads) == 1


def test_all_shards_and_the_projector_come(hub):
    hub.repos[REPO] |= {"mmproj-F32.gguf": b"wide", "mmproj-F16.gguf": b"usual"}
    found = pulled(f"{REPO}:Q8_0")
    assert [Path(path).read_bytes() for path in found["files"]] == [FILES[name] for name in SHARDS]
    assert Path(found["mmproj"]).read_bytes() == b"usual" and len(hub.downloads) == 4


def test_a_repositorys_draft_comes_when_asked_for(hub, capsys):
    assert "no separate draft" in refusal(2, REPO, "--draft", command="pull") and not hub.downloads
    hub.repos[REPO] |= {"mtp-Model-Q4_0.gguf": b"small", "mtp-Model-BF16.gguf": b"large"}
    assert run(["pull", REPO]) == 0 and "--draft fetches it" in capsys.readouterr().err
    assert run(["pull", REPO, "--draft"]) == 0
    assert f"serve {REPO} --draft {REPO}:mtp-Model-Q4_0`" in capsys.readouterr().err
    assert Path(pulled(REPO, "--draft")["draft"]).read_bytes() == b"small" and len(hub.downloads) == 2


def test_a_file_larger_than_the_hub_hands_over_at_once_comes_in_ranges(hub, monkeypatch):
    hub.largest_answer = 140_000
    monkeypatch.setattr(download, "LARGEST_RANGE", 140_000)
    assert Path(pulled(REPO)["path"]).read_bytes() == FILES["Model-Q4_K_M.gguf"]


def test_nothing_is_ever_substituted(hub, cache):
    del hub.repos[REPO][SHARDS[1]]
    hub.repos |= {"maker/plain": {"model.safetensors": b""}, "maker/odd": {"../../../../x.gguf": b"x"}}
    for reference, said in [
        (f"{REPO}:Q4_K", "Q4_K_M, UD-Q4_K_XL"),
        (f"{REPO}:Q8_0", f"lacks {SHARDS[1]}"),
        ("maker/plain", "no GGUF"),
        ("maker/odd", "no GGUF"),
        ("maker/absent", "does not have"),
        ("maker/a--b", "cannot be the name"),
        ("Model", "OWNER/REPO"),
    ]:
        assert said in refusal(2, reference, command="pull")
    assert not hub.downloads and not list(cache.glob("models--*"))


def kill_part_way(hub, cache):
    hub.cut_after, hub.hold = 200_000, threading.Event()
    with subprocess.Popen([ONEBIT, "pull", REPO]) as process:
        try:
            deadline = time.monotonic() + 60
            while not [path for path in cache.glob("*/blobs/*") if path.stat().st_size > 100_000]:
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.05)
            assert "Another program" in refusal(5, REPO, command="pull")
        finally:
            process.kill()
            hub.hold.set()
    hub.cut_after = None
    assert not list(cache.rglob("*.gguf"))
    return next(cache.glob("*/blobs/*.incomplete"))


@pytest.mark.parametrize("trouble", [None, "no ranges", "damaged part"])
def test_a_killed_download_resumes(hub, cache, trouble):
    partial = kill_part_way(hub, cache)
    kept = partial.stat().st_size
    hub.ranges = trouble != "no ranges"
    if trouble == "damaged part":
        partial.write_bytes(bytes(kept))
    found = pulled(REPO)
    assert Path(found["path"]).read_bytes() == FILES["Model-Q4_K_M.gguf"] and not partial.exists()
    expected = {None: 300_000 - kept, "no ranges": 300_000, "damaged part": 600_000 - kept}
    assert found["downloaded_bytes"] == expected[trouble]


def test_a_connection_that_keeps_breaking_is_taken_up_where_it_broke(hub):
    hub.cut_after = 40_000
    assert Path(pulled(REPO)["path"]).read_bytes() == FILES["Model-Q4_K_M.gguf"]
    assert [each["start"] for each in hub.downloads] == list(range(0, 300_000, 40_000))


def test_a_download_that_gets_nowhere_gives_up(hub, monkeypatch):
    hub.cut_after = 0
    monkeypatch.setattr(download, "_PAUSES", (0,) * 4)
    assert "resumes" in refusal(5, REPO, command="pull") and len(hub.downloads) == 5


def test_wrong_bytes_are_discarded(hub, cache):
    hub.corrupt = True
    assert "checksum" in refusal(1, REPO, command="pull")
    assert not list(cache.glob("models--*/*/*"))


def test_free_disk_is_checked_first(hub):
    hub.claimed_size = 1 << 55
    assert "free" in refusal(5, REPO, command="pull") and not hub.downloads


def test_the_token_goes_to_the_hub_alone(hub):
    hub.token = "hf_secret"
    assert "HF_TOKEN" in onebit("pull", REPO, code=2).stderr
    said = onebit("pull", REPO, env={"HF_TOKEN": hub.token})
    assert hub.downloads[0]["token"] is None and hub.token not in said.stdout + said.stderr


def test_downloads_use_the_proxy(hub):
    onebit("pull", REPO, env={"HTTP_PROXY": hub.url})
    assert hub.downloads[0]["proxied"]


def test_a_hub_that_is_down_or_ruled_out_is_named(hub):
    assert "HF_HUB_OFFLINE" in onebit("pull", REPO, env={"HF_HUB_OFFLINE": "1"}, code=2).stderr
    hub.status = 503
    assert "HTTP 503" in refusal(5, REPO, command="pull")


@pytest.mark.parametrize("asked", [{"Retry-After": "40"}, {"RateLimit": '"resolvers";r=0;t=40'}])
def test_a_hub_that_asks_for_a_wait_gets_it_at_every_step(hub, monkeypatch, asked):
    hub.busy, slept = asked, []
    monkeypatch.setattr(download.time, "sleep", slept.append)
    assert Path(pulled(REPO)["path"]).read_bytes() == FILES["Model-Q4_K_M.gguf"]
    assert slept.count(40) >= 3  # The listing, the file's size and hash, and its contents.
    hub.busy, hub.turned_away = {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}, set()
    assert "900 at most" in refusal(5, f"{REPO}:Q8_0", command="pull")
