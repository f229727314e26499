"""The flags for speculation, and the flags that the engine adds up."""

import json

import pytest

from tests.support import headers
from tests.support.planning import plan, refusal, value, warned, write_profile

HEAD = [("blk.7.nextn.eh_proj.weight", (64, 64), headers.F16)]
MARKOV = [("markov_w1.weight", (64, 64), headers.F16)]


@pytest.fixture
def dflash(tmp_path):
    return headers.model(tmp_path / "dflash.gguf", "dflash", keys={"block_size": 8})


def types(found):
    return value(found, "--spec-type")


def test_gemma_4s_assistant_is_an_mtp_draft_of_gemma_4_alone(tmp_path, tiny):
    keys = {"embedding_length": 256, "embedding_length_out": 1024}
    assistant = headers.model(tmp_path / "assistant.gguf", "gemma4-assistant", keys=keys)
    gemma = headers.model(tmp_path / "gemma.gguf", "gemma4")
    wider = headers.model(tmp_path / "wider.gguf", "gemma4", keys={"embedding_length": 2048})
    assert types(plan(gemma, "--draft", assistant)) == "draft-mtp"
    assert "hidden size of 1024" in refusal(3, wider, "--draft", assistant)
    assert "gemma4 model" in refusal(3, tiny, "--draft", assistant)
    assert "not draft" in refusal(2, gemma, "--draft", assistant, "--spec", "draft")
    assert "--draft" in refusal(2, assistant)


@pytest.mark.parametrize(("keys", "width"), [({}, "8"), ({"sample_from_anchor": False}, "7")])
def test_dspark_drafts_its_whole_block_unless_the_first_place_is_the_anchor(tmp_path, tiny, keys, width):
    draft = headers.model(tmp_path / "d.gguf", "dflash", keys={"block_size": 8} | keys, tensors=MARKOV)
    assert value(plan(tiny, "--draft", draft), "--spec-draft-n-max") == width


def test_a_passed_type_must_match_the_drafts_head(tiny, dflash):
    assert "not dspark" in refusal(2, tiny, "--draft", dflash, "--", "--spec-type", "draft-dspark")


def test_types_given_twice_both_apply(tiny, dflash):
    twice = ("--spec-type", "draft-dflash", "--spec-type", "ngram-mod")
    assert types(plan(tiny, "--draft", dflash, "--", *twice)) == "draft-dflash,ngram-mod"


def test_a_stronger_layer_adds_ngrams_and_replaces_the_draft_type(home, tiny, dflash):
    write_profile(home, "p", f"model: {tiny}\ndraft: {dflash}\nargs: --spec-type draft-mtp,ngram-cache")
    given = ("--profile", "p", "--", "--spec-type")
    assert types(plan(*given, "draft-dflash,ngram-mod")) == "ngram-cache,draft-dflash,ngram-mod"
    assert types(plan(*given, "none")) is None
    assert types(plan("--profile", "p", "--spec", "none")) is None


@pytest.mark.parametrize(
    "options",
    [
        ("--spec", "ngram-mod"),
        ("--spec", "NGRAM-MOD, dflash"),
        ("--", "--spec-type", "ngram-mod"),
        ("--", "--spec-default"),
    ],
)
def test_ngram_mod_goes_beside_a_draft_however_it_is_asked_for(tiny, dflash, options):
    found = plan(tiny, "--draft", dflash, *options)
    assert (types(found), value(found, "-md")) == ("draft-dflash,ngram-mod", str(dflash))
    assert value(found, "--spec-ngram-mod-n-max") is None and "--spec-default" not in found["argv"]


def test_ngram_mod_alone_takes_the_width(tiny):
    found = plan(tiny, "--spec", "ngram-mod", "--draft-max", 16)
    assert (types(found), value(found, "--spec-ngram-mod-n-max")) == ("ngram-mod", "16")
    assert value(found, "--spec-draft-n-max") is None


@pytest.mark.parametrize("spec", ["mtp,dflash", "none,ngram", "ngram,ngram-mod", ",", "medusa"])
def test_kinds_that_cannot_go_together_are_refused(tiny, spec):
    assert "--spec" in refusal(2, tiny, "--spec", spec)


def test_an_unused_mtp_head_is_pointed_out(tmp_path, tiny):
    model = headers.model(tmp_path / "m.gguf", "qwen35", tensors=HEAD)
    assert "unused-mtp-head" in warned(plan(model))
    assert types(plan(model, "--spec", "mtp,ngram-mod")) == "draft-mtp,ngram-mod"
    not_run = headers.model(tmp_path / "glm.gguf", "glm4", tensors=HEAD)
    for quiet in ([model, "--spec", "mtp"], [model, "--spec", "none"], [tiny], [not_run]):
        assert "unused-mtp-head" not in warned(plan(*quiet))


@pytest.mark.parametrize(
    ("first", "second"), [("--tags", "--tags"), ("-otd", "--override-tensor-draft"), ("--lora", "--lora")]
)
def test_lists_given_twice_are_joined(tmp_path, tiny, dflash, first, second):
    one, other = (str(headers.model(tmp_path / f"{name}=CPU")) for name in "ab")
    found = plan(tiny, "--draft", dflash, "--", first, one, second, other)
    assert value(found, first, second) == f"{one},{other}"


def test_aliases_given_twice_both_name_the_model(tiny):
    assert plan(tiny, "--", "-a", "one", "--alias", "two")["aliases"] == ["one", "two"]


def test_template_arguments_given_twice_are_merged_by_key(tiny):
    name = "--chat-template-kwargs"
    found = plan(tiny, "--", name, '{"a": 1, "b": 1}', name, '{"b": 2}')
    assert json.loads(value(found, name)) == {"a": 1, "b": 2}
