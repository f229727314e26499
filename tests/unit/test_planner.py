"""Rules, flag merging, speculation and the shipped profiles."""

import json
import shlex

import pytest

from onebit.engines.llama.planning.flags import parse
from tests.support import headers, machines
from tests.support.planning import plan, refusal, value, warned, write_profile

DISPATCH = "GGML_HRX_DISABLE_DISPATCH"
MTP_HEAD = [("blk.7.nextn.eh_proj.weight", (64, 64), headers.F16)]


def test_hrx_with_several_slots_gets_both_fixes_and_libhsa(tiny, sysroot):
    libhsa = machines.therock(machines.strix_halo(sysroot))
    found = plan(tiny, "--device", "HRX", "--parallel", "4")
    assert [value(found, name) for name in ("--device", "-ngl", "-np", "-c")] == ["HRX0", "99", "4", "32768"]
    assert {"-kvu", "--jinja"} <= set(found["argv"])
    assert (found["env"][DISPATCH], found["env"]["IREE_HAL_AMDGPU_LIBHSA_PATH"]) == (
        "qwen.attention",
        str(libhsa),
    )
    assert "engine-not-built" in warned(found)
    explained = {each["target"] for each in found["reasons"] if each["why"] and each["source"]}
    assert explained == {word for word in found["argv"] if word.startswith("-")} | {*found["env"], "park_ram"}


def test_an_exported_libhsa_wins(tiny, sysroot, monkeypatch):
    machines.therock(sysroot)
    monkeypatch.setenv("IREE_HAL_AMDGPU_LIBHSA_PATH", "/mine.so")
    assert plan(tiny, "--device", "hrx")["env"]["IREE_HAL_AMDGPU_LIBHSA_PATH"] == "/mine.so"


@pytest.mark.parametrize("options", ["hrx", "hrx -np 1", "vulkan -np 4", "rocm -np 4", "cpu -np 4"])
def test_one_slot_and_other_devices_get_neither_fix(tiny, options):
    found = plan(tiny, "--device", *options.split())
    assert "-kvu" not in found["argv"]
    assert "--no-kv-unified" in found["argv"]
    assert DISPATCH not in found["env"]
    assert value(found, "-np") == str(found["slots"])


@pytest.mark.parametrize(
    ("exported", "expected"),
    [
        ("", "p,c,qwen.attention"),
        ("a, b,", "a,b,p,c,qwen.attention"),
        (" qwen.attention ,c", "qwen.attention,c,p"),
    ],
)
def test_the_dispatch_list_is_merged(home, tiny, monkeypatch, exported, expected):
    monkeypatch.setenv(DISPATCH, exported)
    write_profile(home, "p", f"env: {{{DISPATCH}: ' p'}}")
    assert (
        plan(tiny, "--profile", "p", "--device", "hrx", "-np", "2", "--env", f"{DISPATCH}=c")["env"][DISPATCH]
        == expected
    )


@pytest.mark.parametrize(
    "options",
    [
        "--device hrx -- -np 4",
        "--device hrx -np 1 -- --parallel=4",
        "--device hrx -- -np -1",
        "--device hrx --env LLAMA_ARG_N_PARALLEL=4",
        f"--device hrx -np 4 --unset-env {DISPATCH} -- -no-kvu",
        "--device vulkan -np 4 -- -dev HRX0",
    ],
)
def test_the_rules_cannot_be_dodged(tiny, options):
    found = plan(tiny, *options.split())
    assert (found["slots"], value(found, "-np", "--parallel"), found["env"][DISPATCH]) == (
        4,
        "4",
        "qwen.attention",
    )
    assert [word for word in found["argv"] if "kvu" in word or "unified" in word] == ["-kvu"]


def test_an_exported_engine_variable_is_dropped_and_reported(tiny, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_N_PARALLEL", "4")
    found = plan(tiny, "--device", "hrx")
    assert (found["slots"], found["env"]["LLAMA_ARG_N_PARALLEL"]) == (1, None)
    assert "dropped-variable" in warned(found)


def test_flags_merge_by_meaning(home, tiny):
    write_profile(home, "p", "args: -c 4096 --override-kv a=int:1,b=int:1 -ot x=CPU")
    passed = "--override-kv b=int:2 --override_kv c=int:3 --seed -1 --ctx-size=512 -ot y=CPU"
    found = plan(tiny, "--profile", "p", "--", *passed.split())
    assert value(found, "--override-kv") == "a=int:1,b=int:2,c=int:3"
    assert (value(found, "--seed"), value(found, "-c", "--ctx-size"), value(found, "-ot")) == (
        "-1",
        "512",
        "y=CPU,x=CPU",
    )


@pytest.mark.parametrize(
    "passed", ["--host x", "--port=1", "--api_key k", "--api-prefix /x", "--no-slots", "-hf a/b"]
)
def test_what_onebit_owns_cannot_be_passed(tiny, passed):
    assert "onebit owns it" in refusal(2, tiny, "--", *passed.split())


@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe", "qwen3next", "kimi-linear", "future"])
def test_delta_net_with_several_slots_is_refused_on_hrx(tmp_path, architecture):
    tensors = [("blk.0.ssm_beta.weight", (64, 64), headers.F16)] if architecture == "future" else []
    path = headers.model(tmp_path / "m.gguf", architecture, tensors=tensors)
    assert "--device vulkan" in refusal(3, path, "--device", "hrx", "-np", "2")
    assert plan(path, "--device", "hrx")["slots"] == 1
    assert "hrx-delta-net-slots" in warned(
        plan(path, "--device", "hrx", "-np", "2", "--ignore-rule", "hrx-delta-net-slots")
    )


def test_mamba_is_no_delta_net(tmp_path):
    assert plan(
        headers.model(tmp_path / "m.gguf", "mamba", keys={"ssm.state_size": 16}),
        "--device",
        "hrx",
        "-np",
        "2",
    )


def test_the_hrx_pins_warnings_and_refusals(tmp_path, tiny, sysroot):
    machines.strix_halo(sysroot)
    odd = headers.model(tmp_path / "m.gguf", tensors=MTP_HEAD)
    found = plan(odd, "--device", "hrx", "-c", "64k", "--ubatch-size", "1k", "--spec", "mtp")
    assert {f"hrx-pin-{each}" for each in ("long-context", "large-ubatch", "mtp")} <= warned(found)
    assert not found["repeatable"]
    assert not {
        each for each in warned(plan(odd, "--device", "vulkan", "-c", "64k")) if each.startswith("hrx")
    }
    assert "flash attention" in refusal(3, tiny, "--device", "hrx", "--", "-fa", "0")
    assert "upstream" in refusal(3, headers.model(tmp_path / "n.gguf", "qwen4exp"), "--device", "hrx")
    assert "Did you mean hrx-gfx" in refusal(2, tiny, "--ignore-rule", "hrx-gf")


def test_hip_on_an_apu_keeps_kv_per_slot(tiny, sysroot, monkeypatch):
    machines.strix_halo(sysroot)
    monkeypatch.setenv("GGML_CUDA_ENABLE_UNIFIED_MEMORY", "0")
    found = plan(tiny, "--device", "hip", "-np", "2", "--", "-kvu")
    assert not found["kv_unified"]
    assert {"hip-apu-kv-per-slot", "unified-memory-inherited"} <= warned(found)
    assert "unified-memory-inherited" not in warned(
        plan(tiny, "--unset-env", "GGML_CUDA_ENABLE_UNIFIED_MEMORY")
    )


def test_secrets_stay_out_of_a_plan(tiny):
    assert "hunter2" not in json.dumps(plan(tiny, "--env", "HF_TOKEN=hunter2"))


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors", "kind", "width"),
    [
        ("qwen3", {}, [], "draft-simple", "8"),
        ("qwen3", {}, MTP_HEAD, "draft-mtp", "2"),
        ("dflash", {"block_size": 16}, [], "draft-dflash", "15"),
        ("dflash", {"block_size": 8, "selector_top_k": 4}, [], "draft-dflash", "7"),
        ("eagle3", {"target_hidden_size": 1024}, [], "draft-eagle3", "3"),
    ],
)
def test_the_kind_of_speculation_is_read_from_the_draft(
    tmp_path, tiny, architecture, keys, tensors, kind, width
):
    draft = headers.model(tmp_path / "d.gguf", architecture, keys=keys, tensors=tensors)
    found = plan(tiny, "--device", "vulkan", "--draft", draft)
    names = ("--spec-type", "--spec-draft-n-max", "-md", "--spec-draft-device", "--spec-draft-sampling")
    assert [value(found, name) for name in names] == [kind, width, str(draft), "Vulkan0", "probabilistic"]
    assert found["memory"]["draft_bytes"] > draft.stat().st_size
    assert "spec" not in " ".join(plan(tiny, "--draft", draft, "--spec", "none", "--alias", "m")["argv"][3:])


def test_a_draft_must_belong_to_its_model(tmp_path):
    target = headers.model(tmp_path / "t.gguf", general=headers.vocabulary(300))

    def problem(code, *options, **draft):
        return refusal(code, target, "--draft", headers.model(tmp_path / "d.gguf", **draft), *options)

    assert "600 tokens" in problem(3, general=headers.vocabulary(600))
    assert "vocabularies differ" in problem(3, general=headers.vocabulary(300, "other"))
    assert "hidden size of 2048" in problem(3, architecture="dflash", keys={"embedding_length": 2048})
    assert "at most 7" in problem(2, "--draft-max", "8", architecture="dflash", keys={"block_size": 8})
    assert "not mtp" in problem(2, "--spec", "mtp", architecture="dflash")
    assert "--draft FILE" in refusal(2, target, "--spec", "dflash")
    assert value(plan(target, "--spec", "ngram"), "--spec-type") == "ngram-simple"


def has_flags(found, line):
    """Compares by meaning, so `-dev` matches `--device`."""
    ours = {(each.key, each.values, each.on) for each in parse(found["argv"][1:], "", None)}
    assert {(each.key, each.values, each.on) for each in parse(shlex.split(line), "", None)} <= ours


def test_the_field_profiles(tmp_path, tiny, sysroot, monkeypatch):
    machines.strix_halo(sysroot)
    flash = headers.model(tmp_path / "flash.gguf", "qwen4exp", keys={"context_length": 262144})
    mtp = headers.model(tmp_path / "mtp.gguf", "qwen4exp", tensors=MTP_HEAD)
    dflash = headers.model(tmp_path / "dflash.gguf", "dflash", keys={"block_size": 8, "selector_top_k": 4})
    has_flags(
        plan(tiny, "--profile", "dflash2-concurrent", "--draft", dflash),
        "-np 3 -c 12288 --spec-type draft-dflash --spec-draft-n-max 7 --spec-draft-sampling probabilistic",
    )
    has_flags(plan(tiny, "--profile", "strix-halo-hrx"), "--device HRX0 -np 4 -kvu")

    on_hip = (flash, "--profile", "flash-next-hip-mtp", "--draft", mtp)
    found = plan(*on_hip)
    has_flags(
        found,
        f"--spec-type draft-mtp -md {mtp} --spec-draft-device ROCm0 --spec-draft-ngl 99 --spec-draft-n-max 2 "
        "--spec-draft-p-split 0.10 -dev ROCm0 -ngl 999 -fa on -fit off --load-mode none --lazy-mode on-direct "
        "-ctk f16 -ctv f16 -c 262144 -b 16384 -ub 16384 --parallel 1 --metrics",
    )
    variables = {"GGML_HIP_ENABLE_UNIFIED_MEMORY": "1"}
    assert found["env"].items() >= (variables | {"GGML_CUDA_DISABLE_GRAPHS": "1"}).items()
    assert "f16" in refusal(3, *on_hip, "--cache-type", "q8_0")
    monkeypatch.setenv("ENABLE_RETAINED_PM4", "1")
    assert (
        plan(*on_hip)["env"].items() >= {"DEBUG_HIP_GRAPH_PM4": "1", "GGML_CUDA_DISABLE_GRAPHS": None}.items()
    )

    found = plan(flash, "--profile", "flash-next-vulkan-mtp", "--draft", mtp)
    has_flags(
        found,
        f"-ngl 99 --load-mode none --lazy-mode on-direct -c 131072 --spec-type draft-mtp -md {mtp} "
        "--spec-draft-n-max 2 -ngld 99 -np 4 -kvu",
    )
    assert found["env"] == {"GGML_NO_BACKTRACE": "1", "GGML_VK_MMV_NO_SPLIT": "1"}
    has_flags(
        plan(flash, "--profile", "flash-next-vulkan-dual"),
        "-c 524288 -np 2 -ngl 40 -b 512 -ub 128 -ctk q8_0 -ctv q8_0 --cache-ram 4096 --no-cache-idle-slots "
        "--load-mode mmap -ot per_layer_token_embd=CPU",
    )


@pytest.mark.parametrize(
    ("passed", "expected"),
    [
        ("--rope-scaling yarn", 32768),
        ("--rope-scaling yarn --rope-scale 2", 65536),
        ("--override-kv qwen3.context_length=int:131072", 131072),
    ],
)
def test_the_context_is_what_the_engine_will_really_allow(tiny, passed, expected):
    assert plan(tiny, "-c", "128k", "--", *passed.split())["ctx_per_slot"] == expected
