"""Which rules hold on which pin, and on engines of unknown origin."""

from types import SimpleNamespace

import gguf
import pytest

from onebit.builds import probe, store
from onebit.builds.pins import all_pins
from onebit.config.devices import device_profile
from onebit.config.layers import COMMAND_LINE, Layer, Stack
from onebit.config.schema import DEVICES
from onebit.engines.registry import make_plan
from onebit.gateway.model_cards import model_card
from onebit.manage.agents import AGENTS, ModelInfo, context_warning
from tests.support import headers, machines
from tests.support.planning import plan, refusal, value, warned

FLAGS = (
    "-m, --model N|-c, --ctx-size N|--alias N|--device N|-ngl N|-np N|-kvu, --kv-unified, -no-kvu, --no-kv-unified"
    "|-ub N|-b N|-ctk N|-ctv N|--jinja|--metrics|--embedding|--reranking|--pooling N|--cache-ram N"
    "|--spec-type N|--spec-draft-n-max N|--mmproj N|-fa N|--context-shift|--temp N|--port N|--lora N"
)
LISTED = {"hrx": "HRX0", "vulkan": "Vulkan0", "hip": "ROCm0"}


@pytest.fixture
def on(tmp_path, sysroot, monkeypatch):
    """Returns the options that plan for a device on an engine of that origin."""
    machines.strix_halo(sysroot)
    gpus = tuple(probe.ListedDevice(name, "Radeon 8060S", 64 << 30, 64 << 30) for name in LISTED.values())
    monkeypatch.setattr(probe, "list_devices", lambda *_: gpus)
    monkeypatch.setattr(
        probe, "help_text", lambda *_: "".join(f"{flag:<60}help\n" for flag in FLAGS.split("|"))
    )

    def options(pin=None, family=None, devices=("hrx", "vulkan", "cpu"), device="hrx"):
        name = f"engine{len(store.names())}"
        (tmp_path / name).touch(0o755)
        family = family or (all_pins()[pin].family if pin else None)
        store.save_engine(store.EngineRecord(name, tmp_path / name, family=family, pin=pin, devices=devices))
        return "--engine", name, "--device", device

    return options


@pytest.fixture
def delta_net(tmp_path):
    return headers.model(tmp_path / "delta.gguf", "qwen35")


@pytest.fixture
def mla(tmp_path):
    return headers.model(tmp_path / "mla.gguf", keys={"attention.kv_lora_rank": 512})


def about_hrx(planned):
    return {each for each in warned(planned) if each.startswith("hrx")}


def test_rules_name_only_pins_that_exist():
    named = {
        pin
        for device in DEVICES
        for rule in device_profile(device).rules
        for pin in rule.pins + rule.except_pins
    }
    assert named == all_pins().keys()


@pytest.mark.parametrize("pin", ["hrx", "hrx-next", None])
def test_every_hrx_engine_gets_both_fixes_for_several_slots_and_only_an_f16_cache(on, tiny, pin):
    found = plan(tiny, *on(pin), "-np", "4")
    assert "-kvu" in found["argv"] and found["env"]["GGML_HRX_DISABLE_DISPATCH"] == "qwen.attention"
    assert "hrx-kv-type" in refusal(3, tiny, *on(pin), "--cache-type", "q8_0")


def test_delta_net_runs_up_to_eight_slots_on_hrx_next_only(on, delta_net):
    found = plan(delta_net, *on("hrx-next"), "-np", "8")
    assert "-kvu" in found["argv"] and not about_hrx(found)
    assert "--parallel 8" in refusal(3, delta_net, *on("hrx-next"), "-np", "9")
    said = refusal(3, delta_net, *on("hrx"), "-np", "2")
    assert "onebit build --device hrx" in said and "--device vulkan" in said
    assert "hrx-pin-delta-net" in warned(plan(delta_net, *on("hrx")))


@pytest.mark.parametrize("family", [None, "hrx", "upstream"])
def test_an_hrx_engine_of_unknown_origin_gets_the_strict_rules(on, tiny, delta_net, mla, family):
    assert "--ignore-rule hrx-delta-net-slots" in refusal(3, delta_net, *on(family=family), "-np", "2")
    assert "hrx-pin-mla" in refusal(3, mla, *on(family=family))
    assert "hrx-pin-memory-leak" in warned(plan(tiny, *on(family=family)))


def test_the_faults_of_the_hrx_pin_are_not_held_against_hrx_next(on, tiny, mla, tmp_path):
    large = ("-c", "64k", "--ubatch-size", "1k")
    old = plan(tiny, *on("hrx"), *large)
    assert about_hrx(old) == {"hrx-pin-memory-leak", "hrx-pin-long-context", "hrx-pin-large-ubatch"}
    assert not old["repeatable"] and "hrx-next" in refusal(3, mla, *on("hrx"))
    for model in (mla, headers.model(tmp_path / "next.gguf", "qwen4exp")):
        new = plan(model, *on("hrx-next"), *large)
        assert not about_hrx(new) and new["repeatable"]


@pytest.mark.parametrize("device", ["cpu", "vulkan", "hip"])
def test_an_unknown_engine_hears_of_the_hrx_pin_only_if_it_has_that_back_end(on, mla, device):
    assert not about_hrx(plan(mla, *on(devices=(device,), device=device), "-c", "64k"))
    assert "hrx-pin-mla" in refusal(3, mla, *on(devices=("hrx", device), device=device))


@pytest.mark.parametrize("device", ["hrx", "vulkan", "cpu"])
@pytest.mark.parametrize("weights", ["MXFP4", "Q2_K", "IQ1_S", "IQ3_XXS"])
def test_weights_that_answer_garbage_on_the_hrx_pin_are_refused_on_every_device(
    on, tmp_path, device, weights
):
    model = headers.model(tmp_path / "m.gguf", kind=gguf.GGMLQuantizationType[weights])
    assert "hrx-pin-quant" in refusal(3, model, *on("hrx", device=device))
    assert not about_hrx(plan(model, *on("hrx-next")))


def test_a_plan_before_any_build_gets_the_strictest_rules(sysroot, tiny, delta_net, mla):
    machines.strix_halo(sysroot)
    found = plan(tiny, "--device", "hrx", "-np", 4)
    assert "-kvu" in found["argv"] and found["env"]["GGML_HRX_DISABLE_DISPATCH"] == "qwen.attention"
    assert (found["engine"]["family"], found["ctx_size"]) == ("hrx", 32768)
    assert "Until an engine is built" in refusal(3, delta_net, "--device", "hrx", "-np", 2)
    assert "hrx-pin-mla" in refusal(3, mla, "--device", "hrx")


def test_an_engine_of_unknown_family_is_judged_by_its_back_ends(on, tiny, tmp_path):
    assert "hrx-flash-attention" in refusal(3, tiny, *on(), "--flash-attn", "off")
    flash_next = headers.model(tmp_path / "next.gguf", "qwen4exp")
    assert "hrx-pin-qwen4exp" in refusal(3, flash_next, *on(device="vulkan"))
    assert not warned(plan(flash_next, *on(devices=("vulkan",), device="vulkan"), "--cache-type", "q8_0"))


@pytest.mark.parametrize("device", ["hrx", "vulkan"])
def test_onebit_neither_chooses_nor_advises_what_fails_on_the_hrx_pin(on, tiny, tmp_path, device):
    engine, fine = on("hrx", device=device), {"hrx-pin-memory-leak"}
    assert about_hrx(plan(tiny, *engine, "--embedding")) <= fine
    head = [("blk.7.nextn.eh_proj.weight", (64, 64), headers.F16)]
    with_head = headers.model(
        tmp_path / "head.gguf", "qwen35", keys={"nextn_predict_layers": 1}, tensors=head
    )
    assert "unused-mtp-head" not in warned(plan(with_head, *engine))
    assert "unused-mtp-head" in warned(plan(with_head, *on("hrx-next")))


@pytest.mark.parametrize("mode", ["--embedding", "--reranking"])
def test_hrx_embeds_in_one_slot_of_2048_tokens(on, tiny, mode):
    found = plan(tiny, *on("hrx-next"), mode)
    assert (value(found, "-np"), value(found, "-c")) == ("1", "2048")
    assert "--parallel 1" in refusal(3, tiny, *on("hrx-next"), mode, "-np", "2")
    assert "-c 2048" in refusal(3, tiny, *on("hrx-next"), mode, "-c", "4096")


def test_hip_on_an_apu_is_left_alone_on_the_pin_that_has_the_fix(on, tiny):
    found = plan(tiny, *on("upstream", devices=("hip",), device="hip"), "--", "-kvu")
    assert (found["slots"], found["kv_unified"], warned(found)) == (4, True, set())
    assert not plan(tiny, *on(devices=("hip",), device="hip"), "--", "-kvu")["kv_unified"]


@pytest.mark.parametrize(
    ("name", "text", "pin", "device", "is_dropped"),
    [
        ("GGML_CUDA_ENABLE_UNIFIED_MEMORY", "0", "upstream", "hip", True),
        ("HSA_USE_SVM", "0", "hrx", "hrx", True),
        ("HSA_USE_SVM", "0", None, "hrx", True),
        ("HSA_USE_SVM", "1", "hrx", "hrx", False),
        ("HSA_USE_SVM", "0", "hrx-next", "hrx", False),
        ("HSA_USERPTR_FOR_PAGED_MEM", "0", "hrx", "hrx", True),
        ("HSA_OVERRIDE_GFX_VERSION", "12.0.1", "upstream", "hip", True),
        ("HSA_OVERRIDE_GFX_VERSION", "10.3.0", "hrx-next", "hrx", True),
        ("HSA_OVERRIDE_GFX_VERSION", "11.5.2", "upstream", "hip", True),
        ("HSA_OVERRIDE_GFX_VERSION", "11.5.1", "upstream", "hip", False),
        ("HSA_OVERRIDE_GFX_VERSION", "11.0.0", "upstream", "hip", False),
    ],
)
def test_a_harmful_export_reaches_the_engine_only_through_env(
    on, tiny, monkeypatch, name, text, pin, device, is_dropped
):
    engine, listed_with, list_devices = on(pin, devices=(device,), device=device), [], probe.list_devices
    monkeypatch.setattr(probe, "list_devices", lambda _, env: listed_with.append(env) or list_devices())
    monkeypatch.setenv(name, text)
    found = plan(tiny, *engine)
    assert found["env"].get(name, text) == listed_with[-1].get(name) == (None if is_dropped else text)
    assert any(f"{name} is dropped" in each["message"] for each in found["warnings"]) == is_dropped
    assert plan(tiny, *engine, "--env", f"{name}={text}")["env"][name] == listed_with[-1][name] == text


def test_the_machines_config_file_may_set_only_what_the_plan_overrides(on, tiny, sysroot):
    engine, path = on("upstream", devices=("vulkan",), device="vulkan"), sysroot / "etc/llama.cpp/config.ini"
    machines.put(path, "\ufeff; ours\r\nversion = 1\r\n[*]\r\n  ngl = 5\r\nport = 1\r\n[other]\r\ntemp = 1")
    assert plan(tiny, *engine)
    for text in ("ctk = q4_0", "[*]\nctk=q4_0", "[default]\nctk = q4_0 ; small"):
        machines.put(path, text)
        assert f"{path} sets ctk" in refusal(3, tiny, *engine)
        assert value(plan(tiny, *engine, "--cache-type", "f16"), "-ctk") == "f16"
    machines.put(path, "lora = /hidden.gguf")
    assert "sets lora" in refusal(3, tiny, *engine, "--", "--lora", "/other.gguf")


def test_four_slots_on_hrx_get_a_usual_context_on_the_next_pin_and_one_advice_on_the_old(on, tmp_path):
    model = headers.model(tmp_path / "m.gguf", keys={"context_length": 262144})
    assert plan(model, *on("hrx-next"), "--parallel", 4)["ctx_per_slot"] == 65536
    (_, engine, _, device), advice = on("hrx"), "`onebit build --device hrx`"
    given = Layer(COMMAND_LINE, {"model": str(model), "engine": engine, "device": device, "parallel": 4})
    old = make_plan(Stack((given,)))
    card = model_card(
        SimpleNamespace(plan=old, supervisor=SimpleNamespace(state="ready"), resident=True), "m"
    )
    raised = plan(model, *on("hrx"), "--parallel", 4, "-c", "256k")["warnings"]
    said = [
        context_warning(AGENTS["claude"], ModelInfo.of(card)),
        next(each.why for each in old.reasons if each.target == "-c"),
        next(each["hint"] for each in raised if each["id"] == "hrx-pin-long-context"),
    ]
    assert all(advice in each and "--ctx-size" not in each and "-c " not in each for each in said)
