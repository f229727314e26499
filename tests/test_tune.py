"""`onebit tune`, on a stand-in whose speed and faults follow its flags."""

import pytest
import yaml

from onebit.app.tune_space import merged, starting_point
from onebit.config import profiles
from onebit.config.layers import Layer
from onebit.errors import UsageError
from tests import faulty
from tests.cli import onebit, onebit_json

WORK = ("--depth", 32, "--tokens", 24, "--device", "cpu", "--ctx-per-slot", 256)
FAST = {"step": 0.002}


def tune(tmp_path, engine, model, when, *args, **behaviour):
    binary = faulty.program(tmp_path / "toy", engine, when, step=0.012, **behaviour)
    return onebit_json("tune", model, "--llama-server", binary, "--save", "tuned", *WORK, *args)


def test_the_winner_is_saved_and_plans_as_it_was_measured(tmp_path, engine, model):
    profiles.save("base", {"threads": 1})
    outcome = tune(
        tmp_path,
        engine,
        model,
        {},
        "--profile",
        "base",
        "--concurrency",
        4,
        "--search",
        "slots",
        "--",
        "-np",
        1,
        "--seed",
        7,
    )
    assert outcome["winner"]["changes"] == {"parallel": 4}
    assert len(outcome["winner"]["rematch"]["winner"]) == 3
    assert onebit_json("plan", "--profile", "tuned", cwd="/")["argv"] == outcome["winner"]["argv"]
    saved = yaml.safe_load(profiles.find("tuned").read_text())
    assert (saved["extends"], saved["model"], saved["args"]) == (["base"], str(model), ["--seed", "7"])
    assert any(each.startswith("recall (skip)") for each in saved["unverified"])


def test_a_fast_setup_that_leaks_is_rejected(tmp_path, engine, model):
    outcome = tune(
        tmp_path, engine, model, {" -kvu": FAST | {"faults": ["leak"]}}, "-np", 2, "--search", "kv"
    )
    assert "does not pass isolation" in outcome["tried"][-1]["detail"]
    assert (outcome["improved"], profiles.own()) == (False, {})


def test_what_is_refused_fails_or_loops_is_passed_over(tmp_path, engine, model):
    when = {"ngram-simple": FAST | {"faults": ["loop"]}, "-fa on": {"dies": "ErrorOutOfDeviceMemory"}}
    outcome = tune(
        tmp_path,
        engine,
        model,
        when,
        "--cache-type",
        "q8_0",
        "--search",
        "speculation,flash-attn",
        "--tokens",
        48,
    )
    assert [each["result"] for each in outcome["tried"]] == ["measured", "discarded", "refused", "failed"]
    assert not outcome["improved"]


def test_the_budget_ends_the_search(tmp_path, engine, model):
    outcome = tune(tmp_path, engine, model, {}, "--budget", "1ms", faults=["random-weights"])
    assert len(outcome["tried"]) == 1
    assert ["no sense" in outcome["notes"][0], "budget" in outcome["notes"][1]] == [True, True]


@pytest.mark.parametrize(
    ("name", "said"), [("mine", "--force"), ("../up", "cannot be the name"), ("", "cannot be the name")]
)
def test_the_name_is_checked_before_anything_else(name, said):
    path = profiles.save("mine", {"threads": 3})
    assert said in onebit("tune", "--save", name, code=2).stderr
    assert "threads: 3" in path.read_text()


def test_a_change_replaces_the_same_flag_in_any_spelling():
    values = {
        "args": ("--parallel=2", "--seed", "-1", "--kv-unified", "--flash-attn", "-t", "2"),
        "ctx_size": 512,
    }
    change = {"parallel": 4, "flash_attn": "off", "args": ("--no-kv-unified",)}
    assert merged(values, change) == change | {
        "ctx_size": 512,
        "args": ("--seed", "-1", "-t", "2", "--no-kv-unified"),
    }


def test_retuning_a_profile_makes_no_circle():
    profiles.save("base", {"threads": 1})
    profiles.save("mine", {"extends": ["base"], "ctx_size": 512, "env": {"A": "1"}})
    setup = starting_point("mine", Layer("typed", {"ctx_per_slot": 256, "env": {"B": "2"}}), "mine")
    assert setup.values == {"extends": ("base",), "ctx_per_slot": 256, "env": {"A": "1", "B": "2"}}
    with pytest.raises(UsageError, match="mine extends base"):
        starting_point("mine", Layer("typed", {}), "base")
