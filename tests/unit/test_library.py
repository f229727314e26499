"""The GGUF reader, and finding models."""

import os
import struct

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from onebit.config.layers import derived
from onebit.models.gguf import ModelFileError, read_header
from tests.support import headers, machines
from tests.support.planning import call, plan, refusal, value


def listed():
    return {each["name"]: each for each in call("models")[1]["models"]}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(st.lists(st.tuples(st.integers(4, 900), st.binary(min_size=1, max_size=8)), min_size=1, max_size=3))
def test_a_damaged_header_is_planned_for_or_refused(tmp_path, damage):
    path = headers.model(tmp_path / "m.gguf", gib=0, layers=2, general=headers.vocabulary(8))
    with path.open("r+b") as file:
        for at, data in damage:
            file.seek(at)
            file.write(data)
    from onebit.config.layers import Layer, Stack
    from onebit.engines.registry import make_plan
    from onebit.errors import OnebitError

    try:
        assert (
            make_plan(
                Stack((Layer(derived("t"), {"model": str(path), "device": "cpu"}),)), strict=False
            ).limits.slots
            >= 1
        )
    except OnebitError as error:
        assert error.exit_code in (2, 3)


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        (struct.pack("<QQ", 2**60, 0), "tensors, over the limit"),
        (struct.pack("<QQ", 0, 2**60), "keys, over the limit"),
        (struct.pack("<QQQ", 0, 1, 2**60), "bytes in a string, over the limit"),
        (struct.pack("<QQQcIIQ", 0, 1, 1, b"k", 9, 8, 2**60), "strings, over the limit"),
        (struct.pack("<QQQcIIQ", 0, 1, 1, b"k", 9, 4, 2**60), "bytes of header, over the limit"),
        (struct.pack("<QQQcIIQ", 0, 1, 1, b"k", 9, 9, 1), "nested arrays"),
    ],
)
def test_the_readers_limits(tmp_path, rest, expected):
    (tmp_path / "m.gguf").write_bytes(b"GGUF\3\0\0\0" + rest)
    with pytest.raises(ModelFileError, match=expected):
        read_header(tmp_path / "m.gguf")


def test_any_shard_leads_to_the_first_and_a_missing_one_is_named(tmp_path):
    paths = [tmp_path / f"big-Q8_0-0000{at}-of-00003.gguf" for at in (1, 2, 3)]
    headers.model(paths[0], gib=1, general={"split.count": 3})
    for at, path in enumerate(paths[1:]):
        headers.write(path, "qwen3", {}, [(f"blk.{at}.ssm_ba.weight", (1024, 1 << 19), headers.F16)])
    found = plan(paths[2], "--device", "cpu")
    assert (value(found, "-m"), found["memory"]["weights_bytes"]) == (str(paths[0]), 3 << 30)
    assert "delta-net" in refusal(3, paths[0], "--device", "hrx", "-np", "2")
    paths[1].unlink()
    assert f"{paths[1].name} is missing" in refusal(2, paths[2])


def test_broken_files_are_listed_named_and_left_alone(home, tiny):
    folder = tiny.parent
    (home / "config.yaml").write_text(f"model_dirs: [{folder}]")
    os.truncate(half := headers.model(folder / "half.gguf"), half.stat().st_size // 2)
    (folder / "empty.gguf").touch()
    (folder / "pointer.gguf").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    (folder / "link.gguf").symlink_to("gone")
    (folder / "weights.safetensors").write_bytes(struct.pack("<Q", 2) + b"{}")
    os.mkfifo(folder / "pipe.gguf")
    before = sorted(folder.iterdir())
    causes = {
        "half": "truncated",
        "empty": "empty",
        "pointer": "LFS",
        "link": "dangling",
        "pipe": "not a regular",
    }
    for name, cause in (causes | {"weights.safetensors": "safetensors"}).items():
        assert cause in listed()[name]["problem"]
        assert cause in refusal(2, name)
    assert plan()["name"] == "tiny"
    assert sorted(folder.iterdir()) == before


def test_only_the_vision_model_gets_the_projector(tmp_path):
    text = headers.model(tmp_path / "Text-8B-Q8_0.gguf", keys={"embedding_length": 4096})
    vision = headers.model(tmp_path / "Seer-2B-Q4_K_M.gguf")
    projector = headers.projector(tmp_path / "mmproj-F16.gguf")
    draft = headers.model(tmp_path / "Seer-DFlash.gguf", "dflash")
    assert value(plan(vision), "--mmproj") == str(projector)
    assert value(plan(text), "--mmproj") is None
    assert "--draft" in refusal(2, draft)
    assert "--mmproj" in refusal(2, projector)

    rival = headers.model(tmp_path / "Plain-2B-Q8_0.gguf")
    doubt = refusal(2, vision)
    assert str(projector) in doubt
    assert rival.name in doubt
    assert value(plan(vision, "--mmproj", "none"), "--mmproj") is None
    projector = projector.rename(tmp_path / "mmproj-Seer-2B-f16.gguf")
    assert (value(plan(vision), "--mmproj"), value(plan(rival), "--mmproj")) == (str(projector), None)


def test_models_are_found_in_every_usual_place_and_judged_for_fit(tmp_path, home, sysroot):
    machines.strix_point(sysroot)
    snapshot = tmp_path / "hf/hub/models--org--Model-GGUF/snapshots/abc"
    hub = headers.model(snapshot / "Model-UD-Q4_K_XL.gguf", gib=20)
    headers.model(snapshot / "Model-Q8_0.gguf", gib=40)
    headers.model(tmp_path / "user/.cache/llama.cpp/cached.gguf")
    headers.model(tmp_path / "user/.lmstudio/models/pub/repo/same.gguf")
    headers.model(home / "models/same.gguf", "llama")
    found = listed()
    assert set(found) == {
        "org/Model-GGUF:UD-Q4_K_XL",
        "org/Model-GGUF:Q8_0",
        "cached",
        "repo/same",
        "models/same",
    }
    assert (found["org/Model-GGUF:UD-Q4_K_XL"]["fits"], found["org/Model-GGUF:Q8_0"]["fits"]) == (True, False)
    assert (found["models/same"]["architecture"], found["cached"]["quant"]) == ("llama", "F16")
    assert value(plan("ORG/model-gguf:ud-q4_k_xl"), "-m") == str(hub)
    assert "repo/same" in refusal(2, "same")
    assert "org/Model-GGUF:Q2_K is not on this machine" in refusal(2, "org/Model-GGUF:Q2_K")
    assert "default_model" in refusal(2)
    headers.model(home / "models/same.gguf", "gemma3")
    assert listed()["models/same"]["architecture"] == "gemma3"


def test_a_model_that_needs_two_cards_is_listed_as_fitting(home, sysroot):
    machines.machine(sysroot, 62, ("r9700", 16, 31), ("r9700", 16, 31))
    for gib in (21, 40):
        headers.model(home / f"models/{gib}.gguf", gib=gib)
    assert {name: each["fits"] for name, each in listed().items()} == {"21": True, "40": False}


@pytest.mark.parametrize(("pooling", "flag"), [(1, "--embedding"), (4, "--reranking")])
def test_embedding_and_rerank_models_get_their_flags(tmp_path, pooling, flag):
    found = plan(headers.model(tmp_path / "m.gguf", keys={"pooling_type": pooling}), "--device", "cpu")
    assert flag in found["argv"]
    assert int(value(found, "-ub")) == int(value(found, "-b")) == found["ctx_per_slot"]


@pytest.mark.parametrize(
    ("role", "architecture", "general", "advice"),
    [
        ("adapter", "qwen3", {"general.type": "adapter"}, "--lora"),
        ("control-vector", "controlvector", {}, "--control-vector"),
        ("imatrix", "qwen3", {"general.type": "imatrix"}, "quantize"),
        ("vocabulary", "qwen3", headers.vocabulary(8), "without weights"),
    ],
)
def test_a_gguf_that_is_no_model_is_known_for_what_it_is(home, role, architecture, general, advice):
    tensors = [] if role == "vocabulary" else [("blk.0.attn_q.weight.lora_a", (64, 8), headers.F16)]
    headers.write(home / "models/other.gguf", architecture, {}, tensors, general)
    model = headers.model(home / "models/real.gguf")
    assert (listed()["other"]["role"], listed()["other"]["fits"]) == (role, None)
    assert advice in refusal(2, "other")
    assert "not a draft" in refusal(2, model, "--draft", "other")
    assert plan()["name"] == "real"


def test_a_cached_quant_is_found_without_its_prefix_and_a_cached_draft_is_not_the_model(tmp_path):
    snapshot = tmp_path / "hf/hub/models--org--M-GGUF/snapshots/abc"
    draft = headers.model(snapshot / "dspark-M-Q8_0.gguf", "dflash")
    for reference in ("org/M-GGUF", "org/M-GGUF:Q8_0"):
        assert "not on this machine" in refusal(2, reference)
    assert value(plan(headers.model(tmp_path / "m.gguf"), "--draft", "org/M-GGUF:Q8_0"), "-md") == str(draft)
    model = headers.model(snapshot / "M-UD-Q4_K_XL.gguf")
    assert value(plan("org/M-GGUF:Q4_K_XL"), "-m") == value(plan("org/M-GGUF"), "-m") == str(model)
