"""Which rules hold on which HRX pin, and on engines of unknown origin."""

import pytest

from onebit.config.devices import device_profile
from onebit.config.schema import DEVICES
from onebit.engines import probe, store
from onebit.engines.pins import all_pins
from tests.support import headers, machines
from tests.support.planning import plan, refusal, value, warned

FLAGS = (
    "-m, --model N|-c, --ctx-size N|--alias N|--device N|-ngl N|-np N|-kvu, --kv-unified, -no-kvu, --no-kv-unified"
    "|-ub N|-b N|-ctk N|-ctv N|--jinja|--metrics|--embedding|--reranking|--pooling N|--cache-ram N"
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
    named = {pin for device in DEVICES for rule in device_profile(device).rules for pin in rule.pins}
    assert named == {"hrx", "hrx-next"} <= all_pins().keys()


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
    assert "--pin hrx-next" in said and "--device vulkan" in said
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
    assert not old["repeatable"] and "--pin hrx-next" in refusal(3, mla, *on("hrx"))
    for model in (mla, headers.model(tmp_path / "next.gguf", "qwen4exp")):
        new = plan(model, *on("hrx-next"), *large)
        assert not about_hrx(new) and new["repeatable"]


@pytest.mark.parametrize("device", ["cpu", "vulkan", "hip"])
def test_an_unknown_engine_hears_of_the_hrx_pin_only_if_it_has_that_back_end(on, mla, device):
    assert not about_hrx(plan(mla, *on(devices=(device,), device=device), "-c", "64k"))
    with_hrx = plan(mla, *on(devices=("hrx", device), device=device), "-c", "64k")
    assert about_hrx(with_hrx) == {"hrx-pin-long-context", "hrx-pin-mla"}


@pytest.mark.parametrize("mode", ["--embedding", "--reranking"])
def test_hrx_embeds_in_one_slot_of_2048_tokens(on, tiny, mode):
    found = plan(tiny, *on("hrx-next"), mode)
    assert (value(found, "-np"), value(found, "-c")) == ("1", "2048")
    assert "--parallel 1" in refusal(3, tiny, *on("hrx-next"), mode, "-np", "2")
    assert "-c 2048" in refusal(3, tiny, *on("hrx-next"), mode, "-c", "4096")


def test_advice_for_later_runtimes_is_warned_about(on, tiny, monkeypatch):
    monkeypatch.setenv("HSA_USE_SVM", "0")
    monkeypatch.setenv("HSA_USERPTR_FOR_PAGED_MEM", "0")
    assert about_hrx(plan(tiny, *on("hrx-next"))) == {"hrx-no-svm", "hrx-no-userptr"}
    assert about_hrx(plan(tiny, *on("hrx-next"), "--unset-env", "HSA_USE_SVM")) == {"hrx-no-userptr"}
