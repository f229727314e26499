"""The short list of models: its names, its plans for each machine, and what serving takes from it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onebit.config import profiles
from onebit.manage.offers import reference_for
from onebit.models import folders, names, shortlist
from scripts import hollow_model, shapes
from tests.support import headers, machines, ollama_store
from tests.support.cli import onebit
from tests.support.planning import plan, plan_for, refusal, succeeds, value

TEMPLATE = {"tokenizer.chat_template": "{{ messages }}"}


def cached(repo, name, **options):
    return headers.model(folders.repository_folder(repo) / "snapshots" / ("1" * 40) / name, **options)


def first_choices():
    firsts = {}
    for offer in succeeds("pull"):
        firsts.setdefault(offer["purpose"], offer)
    return firsts


@pytest.mark.parametrize(
    ("typed", "name", "quant"),
    [
        ("qwen3:8b", "qwen3:8b", None),
        ("qwen3", "qwen3:8b", None),
        ("QWEN3:latest", "qwen3:8b", None),
        ("qwen3:8b-q8_0", "qwen3:8b", "Q8_0"),
        ("Qwen3-4B-GGUF", "qwen3:4b", None),
        ("qwen3.8:UD-Q3_K_XL", "qwen3.8:27b", "UD-Q3_K_XL"),
        ("qwen3.6:35b-a3b", "qwen3.6:35b", None),
        ("Qwen3-Coder-30B-A3B-Instruct", "qwen3-coder:30b", None),
        ("gpt-oss", "gpt-oss:20b", None),
        ("nomic-embed-text", "nomic-embed-text:v1.5", None),
    ],
)
def test_a_short_name_finds_its_entry(typed, name, quant):
    assert shortlist.find(typed) == (shortlist.entries()[name], quant)


@pytest.mark.parametrize(
    ("typed", "nearest"),
    [
        ("qwen3:14b", "qwen3:8b"),
        ("qwen3:1.7b", "qwen3:4b"),
        ("Qwen3-0.6B", "qwen3:4b"),
        ("qwen3-codr", "qwen3-coder:30b"),
        ("gemma3:27b", "gemma4:26b"),
        ("qwen2.5-coder:1.5b", "qwen2.5-coder:1.5b-base"),
    ],
)
def test_another_name_is_told_the_nearest_and_never_gets_it(typed, nearest):
    for command in ("pull", "plan"):
        assert f"`onebit pull {nearest}`" in refusal(2, typed, command=command)


def test_a_name_that_is_like_none_is_shown_the_list():
    said = refusal(2, "mistral", command="pull")
    assert "`onebit pull` shows" in said and "nearest" not in said


@given(st.text("qwen3.8:-b/ gpto_Q4KM\n\0é", max_size=20))
def test_any_text_is_an_entry_of_its_family_or_none(typed):
    found = shortlist.find(typed)
    assert found is None or found[0].family.split("-")[0] in typed.lower()
    assert shortlist.advice(typed)


def test_every_entry_is_offered_and_found_by_its_own_name():
    entries = shortlist.entries()
    assert {each.name for listed in shortlist.by_purpose().values() for each in listed} == set(entries)
    assert all(shortlist.find(name) == (entry, None) for name, entry in entries.items())
    assert all(names.hub_reference(entry.repo) for entry in entries.values())
    assert shortlist.starter() in entries


@pytest.mark.parametrize(
    ("name", "shape", "kind"),
    [
        ("qwen3:4b", shapes.qwen3(), "Q4_K"),
        ("qwen3-coder:30b", shapes.mixture_of_experts(), "Q4_K"),
        ("gpt-oss:120b", shapes.gpt_oss(), "MXFP4"),
        ("qwen3.8:27b", shapes.delta_net(64, 5120, 17408, 24, 48, mtp=True), "Q5_K"),
    ],
)
def test_an_outline_needs_the_memory_of_a_file_with_the_real_shape(name, shape, kind):
    entry = shortlist.entries()[name]
    models = entry.model_outline(next(iter(entry.quants))), hollow_model.facts(shape, hollow_model.Type[kind])
    outline, real = (plan_for(each, ram=128, ctx_size=32768, parallel=1).memory for each in models)
    assert [outline.parts[each] for each in ("kv", "state")] == [real.parts[each] for each in ("kv", "state")]
    assert outline.demand.total == pytest.approx(real.demand.total, rel=0.12)


@pytest.mark.parametrize(
    ("ram", "gpus", "agent", "chat"),
    [
        (125, [("halo", 0.5, 120)], ("qwen3.6:35b", "draft-mtp"), "gpt-oss:120b"),
        (31, [("r9700", 31.9, 15)], ("qwen3.8:27b", "draft-mtp"), "gemma4:26b"),
        (31, [("9070xt", 15.9, 15)], ("qwen3.6:35b", None), "gemma4:26b"),
        (24, [], ("gpt-oss:20b", None), "gemma4:26b"),
    ],
)
def test_the_list_puts_first_what_suits_the_machine_with_no_network(sysroot, ram, gpus, agent, chat):
    machines.machine(sysroot, ram, *gpus)
    firsts = first_choices()
    assert (firsts["agent"]["name"], firsts["agent"]["speculation"]) == agent
    assert firsts["chat"]["name"] == chat
    assert list(firsts) == ["agent", "chat", "editor", "embedding", "transcription", "speech"]
    assert not any(each["drawback"] for each in firsts.values())


def test_a_machine_too_small_for_an_agent_is_told_so(sysroot, capsys):
    from onebit.cli.main import run

    machines.machine(sysroot, 6)
    assert first_choices()["agent"]["drawback"] == "does not fit"
    assert run(["pull"]) == 0
    assert "Too large for this machine: qwen3.8:27b," in capsys.readouterr().out


def test_a_smaller_card_gets_the_smaller_quant_unless_another_is_here(sysroot):
    def offered():
        return next(each for each in succeeds("pull") if each["name"] == "qwen3.8:27b")

    machines.machine(sysroot, 31, ("9070xt", 15.9, 15))
    assert offered()["quant"] == "UD-Q3_K_XL"
    cached("unsloth/Qwen3.8-27B-GGUF", "Qwen3.8-27B-UD-Q4_K_XL.gguf")
    assert (offered()["quant"], offered()["downloaded"]) == ("UD-Q4_K_XL", True)


def test_a_listed_model_is_served_with_its_publishers_sampling_unless_the_user_says_otherwise(home):
    path = cached("Qwen/Qwen3-8B-GGUF", "Qwen3-8B-Q6_K.gguf")
    for name in ("qwen3:8b", "qwen3", "Qwen/Qwen3-8B-GGUF:Q6_K", path):
        planned = plan(name)
        assert (planned["model"]["path"], value(planned, "--temp")) == (str(path), "0.6")
    (home / "config.yaml").write_text("args: --temperature 0.1\n")
    assert (value(plan("qwen3"), "--temperature", "--temp"), value(plan("qwen3"), "--top-k")) == ("0.1", "20")
    assert plan("qwen3")["argv"].count("0.6") == 0
    assert "--top-k" not in plan(cached("other/Qwen3-8B-GGUF", "Qwen3-8B-Q6_K.gguf"))["argv"]


def test_a_listed_base_model_is_an_editors():
    cached("ggml-org/Qwen2.5-Coder-1.5B-Q8_0-GGUF", "qwen2.5-coder-1.5b-q8_0.gguf")
    assert plan("qwen2.5-coder:1.5b-base")["purpose"] == "editor"


def test_ollamas_own_copy_comes_first_unless_only_ollama_can_load_it(tmp_path):
    blobs = ollama_store.add("qwen3/8b", model=headers.model(tmp_path / "a.gguf", general=TEMPLATE))
    ollama_store.add("gpt-oss/20b", model=headers.model(tmp_path / "b.gguf", "gptoss", general=TEMPLATE))
    cached("Qwen/Qwen3-8B-GGUF", "Qwen3-8B-Q4_K_M.gguf")
    assert plan("qwen3:8b")["model"]["path"] == str(blobs["model"])
    said = onebit("serve", "gpt-oss:20b", code=2).stderr
    assert "only Ollama" in said and "`onebit pull gpt-oss:20b`" in said
    pulled = cached("ggml-org/gpt-oss-20b-GGUF", "gpt-oss-20b-MXFP4.gguf")
    assert plan("gpt-oss:20b")["model"]["path"] == str(pulled)


def test_a_short_name_means_one_file_everywhere(sysroot):
    def names_of(*args):
        return {name for name in plan(*args)["file_names"] if name.startswith("qwen3")}

    machines.no_gpu(sysroot)
    small = cached("Qwen/Qwen3-8B-GGUF", "Qwen3-8B-Q2_K.gguf")
    assert reference_for("qwen3:8b", profiles.stack()).quant == "Q2_K"
    usual = cached("Qwen/Qwen3-8B-GGUF", "Qwen3-8B-Q4_K_M.gguf")
    assert names_of(small) == {"qwen3:8b-Q2_K"}
    assert names_of(usual) == {"qwen3", "qwen3:8b", "qwen3:8b-Q4_K_M"}
    assert "qwen3-8b" in names_of("qwen3-8b")
    succeeds("models", "remove", "qwen3:8b-q2_k", "--yes")
    assert usual.exists() and not small.exists()


def test_nothing_is_advised_that_may_not_fit(sysroot):
    machines.no_gpu(sysroot)
    assert "cannot tell what fits" in refusal(2, "--device", "vulkan", command="pull")
    assert "onebit pull" not in onebit("pull", "--ctx-per-slot", "1000000").stdout
