"""`plan owner/repo`, `pull --list` and the check before a pull, against a stand-in hub."""

import socket

import pytest
from huggingface_hub import constants

from onebit.cli.main import run
from tests.support import headers, machines
from tests.support.hub import REVISION, serving_hub
from tests.support.planning import call, plan, refusal, value, warned

REPO = "maker/Model-GGUF"
GIB_BY_QUANT = {"Q2_K": 8, "Q4_K_M": 16, "Q6_K": 20, "Q8_0": 40}


@pytest.fixture
def hub(home, monkeypatch, tmp_path, sysroot):
    """The machine has a card of 32 GiB."""
    machines.r9700_beside_igpu(sysroot)
    with serving_hub(monkeypatch) as hub:
        hub.repos[REPO] = {
            f"Model-{quant}.gguf": headers.model(tmp_path / "hub" / f"Model-{quant}.gguf", gib=gib)
            for quant, gib in GIB_BY_QUANT.items()
        }
        yield hub


def test_a_model_on_the_hub_gets_the_plan_that_it_will_get_here(hub, tmp_path):
    files, folder = hub.repos[REPO], tmp_path / "hub"
    files["mmproj-F16.gguf"] = headers.projector(folder / "mmproj-F16.gguf")
    files["dflash-Model-Q8_0.gguf"] = headers.model(folder / "dflash-Model-Q8_0.gguf", "dflash")
    for number in (1, 2):
        name = f"Model-Q5_K_M-0000{number}-of-00002.gguf"
        files[name] = headers.model(folder / name, gib=6)
    given = (f"{REPO}:Q5_K_M", "--draft", f"{REPO}:dflash-Model-Q8_0")
    before = plan(*given)
    assert "not-downloaded" in warned(before) and value(before, "--mmproj") and value(before, "-md")
    assert sum(size for _, size in hub.parts) < 1 << 20 and not (tmp_path / "hf/hub").exists()

    snapshots = tmp_path / "hf/hub/models--maker--Model-GGUF/snapshots"
    snapshots.mkdir(parents=True)
    folder.rename(snapshots / REVISION)
    hub.status = 503
    after = plan(*given)
    assert (before["argv"], before["memory"]) == (after["argv"], after["memory"])


def test_each_quant_is_listed_with_its_fit_and_one_is_marked(hub, capsys):
    hub.repos[REPO] |= {"Model-Q3_K_S.gguf": b"<html>", "Model-F16-00001-of-00002.gguf": b"GGUF"}
    code, found = call("pull", REPO, "--list")
    quants = {each["quant"]: each for each in found["quants"]}
    assert (code, found["recommended"]) == (0, f"{REPO}:Q6_K")
    assert [quants[name]["fits"] for name in GIB_BY_QUANT] == [True, True, True, False]
    assert [quants[name]["size_bytes"] >> 30 for name in GIB_BY_QUANT] == list(GIB_BY_QUANT.values())
    assert (quants["Q6_K"]["placement"], quants["Q6_K"]["ctx_per_slot"]) == ("1 GPU", 32768)
    assert "web page" in quants["Q3_K_S"]["problem"] and "lacks" in quants["F16"]["problem"]

    assert run(["pull", REPO, "--list", "--parallel", "8", "--ctx-per-slot", "32k"]) == 0
    assert f"Get it with `onebit pull {REPO}:Q6_K`" in capsys.readouterr().out
    assert run(["pull", REPO, "--list", "--parallel", "128", "--ctx-per-slot", "32k"]) == 0
    assert "None fits" in capsys.readouterr().out and not hub.downloads


def test_a_refusal_names_the_repository_to_look_in(hub):
    assert f"`onebit pull {REPO} --list`" in refusal(3, f"{REPO}:Q8_0")


def test_a_pull_that_can_never_fit_says_so_first(hub, monkeypatch, capsys):
    hub.claimed_size = 1 << 55  # So that it stops at the check of the disk, which comes next.
    assert run(["pull", f"{REPO}:Q4_K_M"]) == 5 and "--list" not in capsys.readouterr().err
    assert run(["pull", f"{REPO}:Q8_0"]) == 5
    said = capsys.readouterr().err
    assert said.index(f"onebit pull {REPO} --list") < said.index("of disk")

    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("typer.confirm", lambda question, default, err: default)
    assert "Nothing has been downloaded" in refusal(3, f"{REPO}:Q8_0", command="pull")
    assert "of disk" in refusal(5, f"{REPO}:Q8_0", "--yes", command="pull")


def test_what_keeps_the_headers_away_is_named(hub, monkeypatch):
    def both(code):
        planned = refusal(2, REPO)
        assert "not on this machine" in planned
        return planned, refusal(code, REPO, "--list", command="pull")

    hub.ranges = False
    assert all("ignores requests for part of a file" in each for each in both(2))
    hub.token, hub.gated = "hf_secret", True
    assert all("HF_TOKEN" in each for each in both(2))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert all("Check the network" in each for each in both(5))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert all("HF_HUB_OFFLINE" in each for each in both(2))
