"""`onebit pull`, and the model that `make run` starts with, against a stand-in hub."""

import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from huggingface_hub import scan_cache_dir, try_to_load_from_cache

from onebit.config import folders, profiles
from onebit.engines import store
from onebit.models.hub import projector_for
from scripts import convert
from tests.cli import ONEBIT, onebit, onebit_json
from tests.hub import serving_hub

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


def test_a_model_lands_in_the_standard_cache_once(hub, cache):
    pulled = onebit_json("pull", REPO)
    assert Path(pulled["path"]).read_bytes() == FILES["Model-Q4_K_M.gguf"]
    assert try_to_load_from_cache(REPO, "Model-Q4_K_M.gguf", cache_dir=cache) == pulled["path"]
    assert not scan_cache_dir(cache).warnings and pulled["downloaded_bytes"] == 300_000
    again = onebit("pull", f"hf.co/{REPO}:q4_k_m")
    assert again.stdout.strip() == pulled["path"] and "already" in again.stderr and len(hub.downloads) == 1


def test_all_shards_and_the_projector_come(hub):
    hub.repos[REPO] |= {"mmproj-F32.gguf": b"wide", "mmproj-F16.gguf": b"usual"}
    pulled = onebit_json("pull", f"{REPO}:Q8_0")
    assert [Path(path).read_bytes() for path in pulled["files"]] == [FILES[name] for name in SHARDS]
    assert Path(pulled["mmproj"]).read_bytes() == b"usual" and len(hub.downloads) == 4


def test_each_model_of_a_repository_gets_its_own_projector():
    files = [
        "a-2B-Q8_0.gguf",
        "a-7B-Q8_0.gguf",
        "text-Q8_0.gguf",
        "mmproj-a-2B-f16.gguf",
        "a-7B.mmproj-Q8_0.gguf",
    ]
    assert [projector_for(name, files) for name in files[:4]] == [files[3], files[4], None, None]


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
        ("Model", "owner/repo"),
    ]:
        assert said in onebit("pull", reference, code=2).stderr
    assert not hub.downloads and not list(cache.glob("models--*"))


def kill_part_way(hub, cache):
    hub.cut_after, hub.hold = 200_000, threading.Event()
    with subprocess.Popen([ONEBIT, "pull", REPO]) as process:
        try:
            deadline = time.monotonic() + 60
            while not [path for path in cache.glob("*/blobs/*") if path.stat().st_size > 100_000]:
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.05)
            assert "Another program" in onebit("pull", REPO, code=5).stderr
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
    pulled = onebit_json("pull", REPO)
    assert Path(pulled["path"]).read_bytes() == FILES["Model-Q4_K_M.gguf"] and not partial.exists()
    expected = {None: 300_000 - kept, "no ranges": 300_000, "damaged part": 600_000 - kept}
    assert pulled["downloaded_bytes"] == expected[trouble]


def test_a_connection_that_keeps_breaking_is_taken_up_where_it_broke(hub):
    hub.cut_after = 40_000
    assert Path(onebit_json("pull", REPO)["path"]).read_bytes() == FILES["Model-Q4_K_M.gguf"]
    assert [each["start"] for each in hub.downloads] == list(range(0, 300_000, 40_000))


def test_a_download_that_gets_nowhere_gives_up(hub):
    hub.cut_after = 0
    assert "resumes" in onebit("pull", REPO, code=5).stderr and len(hub.downloads) == 5


def test_wrong_bytes_are_discarded(hub, cache):
    hub.corrupt = True
    assert "checksum" in onebit("pull", REPO, code=1).stderr
    assert not list(cache.glob("models--*/*/*"))


def test_free_disk_is_checked_first(hub):
    hub.claimed_size = 1 << 55
    assert "free" in onebit_json("pull", REPO, code=5)["error"]["message"] and not hub.downloads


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
    assert "HTTP 503" in onebit("pull", REPO, code=5).stderr


def starter(*args):
    command = [sys.executable, "-m", "scripts.starter", *map(str, args)]
    done = subprocess.run(
        command, cwd=Path(__file__).parent.parent, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.fixture
def _has_engine(hub, engine, tmp_path, monkeypatch):
    monkeypatch.setenv("ONEBIT_SYSROOT", str(tmp_path))
    store.save_engine(store.EngineRecord("mine", engine))


@pytest.mark.usefixtures("_has_engine")
def test_make_run_pulls_the_starter_only_when_no_model_is_chosen(hub, model):
    hub.repos["Qwen/Qwen3-4B-GGUF"] = {"Qwen3-4B-Q4_K_M.gguf": b"weights"}
    for args in ([model, "--", "-np", "2"], ["--help"], ["--no-such-option"]):
        assert starter(*args) == ""
    starter("--device", "cpu", "--port", "0")
    assert profiles.stack().settings.default_model == "Qwen/Qwen3-4B-GGUF:Q4_K_M"
    folders.config_file().write_text("default_model: mine\n")
    assert starter() == "" and folders.config_file().read_text() == "default_model: mine\n"
    assert len(hub.downloads) == 1 and store.names() == ["mine"]


@pytest.mark.usefixtures("_has_engine")
def test_make_run_says_so_when_it_takes_the_small_model(hub, model, monkeypatch, capsys):
    from onebit.cli import pull
    from onebit.models.hub import UnavailableError
    from scripts import starter as script

    def refuse(reference):
        raise UnavailableError(onebit_json("pull", reference, code=2)["error"]["message"])

    def link(original, target):
        assert original == convert.CHAT
        target.parent.mkdir(parents=True)
        os.symlink(model, target)

    hub.status = 403
    monkeypatch.setattr(pull, "_pull", refuse)
    monkeypatch.setattr(convert, "download_and_convert", link)
    assert script.main([]) == 0
    said = capsys.readouterr().err
    assert "refuses Qwen/Qwen3-4B-GGUF" in said and f"Taking {convert.CHAT.repo} instead" in said
    assert profiles.stack().settings.default_model == "SmolLM2-135M-Instruct-Q8_0"
    assert starter() == ""
