"""Flags as two real engines spell them."""

import re
from pathlib import Path

import pytest

from onebit.builds import probe
from onebit.config.presets import KNOWN_FIELDS
from onebit.engines.llama.planning.flag_table import BUILT_IN, parse_help
from tests.support import machines, tiny_models
from tests.support.cli import onebit
from tests.support.planning import plan, refusal, value, write_profile
from tests.support.serving import serving


def test_flags_are_spelled_for_each_real_engine(home, tiny, engine, old_engine):
    write_profile(home, "old", "device: cpu\nargs: --no-mmap --draft-max 4\nspec: ngram")
    write_profile(home, "new", "device: cpu\nargs: --load-mode mlock")
    assert value(plan(tiny, "--profile", "old", "--llama-server", engine), "--load-mode") == "none"
    assert "--no-mmap" in plan(tiny, "--profile", "old", "--llama-server", old_engine)["argv"]
    assert {"--no-mmap", "--mlock"} <= set(
        plan(tiny, "--profile", "new", "--llama-server", old_engine)["argv"]
    )
    for binary in (engine, old_engine):
        given = (tiny, "--llama-server", binary, "--device", "cpu")
        assert value(plan(*given, "--draft", tiny, "--", "--draft-max", "4"), "--spec-draft-n-max") == "4"
        assert "--spec-ngram-*-size-m" in refusal(2, *given, "--", "--spec-ngram-size-m", "4")
        assert "Did you mean --cache-reuse" in refusal(2, *given, "--", "--cache-resue", "4")
        assert "q8_0" in refusal(2, *given, "--", "-ctk", "q9")
        assert "--no-cont-batching" not in plan(*given, "--", "--no-cont-batching", "-cb")["argv"]
        sampling = value(plan(*given, "--draft", tiny), "--spec-draft-sampling")
        assert sampling == ("probabilistic" if binary == engine else None)
    assert "it takes on, auto, off" in refusal(
        2, tiny, "--llama-server", engine, "--", "--lazy-mode", "on-direct"
    )
    assert "no flag --lazy-mode" in refusal(2, tiny, "--llama-server", old_engine, "--", "--lazy-mode", "on")


def test_the_built_in_flags_agree_with_both_engines(engine, old_engine):
    known = [parse_help(probe.help_text(binary)) for binary in (engine, old_engine)]
    for spec in BUILT_IN.specs:
        for name in spec.spellings:
            listed = [found for each in known if (found := each.find(name))]
            assert listed, name
            for found in listed:
                assert (found.arity, name in found.negatives) == (spec.arity, name in spec.negatives), name
                assert (
                    found.removed
                    or None in (spec.variable, found.variable)
                    or spec.variable == found.variable
                )


@pytest.mark.parametrize(("width", "lookup"), [("16", None), ("12", None), ("4", "4")])
def test_draft_max_sets_the_width_of_ngrams_too(tiny, engine, width, lookup):
    found = plan(tiny, "--llama-server", engine, "--spec", "ngram", "--draft-max", width)
    assert value(found, "--spec-ngram-simple-size-m") == width
    assert value(found, "--spec-ngram-simple-size-n") == lookup


def test_a_gpu_device_is_refused_by_an_engine_without_its_back_end(tiny, sysroot, engine):
    machines.strix_halo(sysroot)
    failed = onebit("serve", tiny, "--device", "vulkan", "--llama-server", engine, code=4).stderr
    assert "without the vulkan back end" in failed
    assert "onebit build --device vulkan" in failed


def test_the_users_config_file_reaches_the_engine_only_when_asked(engine):
    machines.put(Path.home() / ".config/llama.cpp/config.ini", "[*]\ntemp = 0.25")
    setup = (tiny_models.model(), "--llama-server", engine, "--device", "cpu", "-np", 1, "-c", 256)
    for more in ((), ("--env", f"XDG_CONFIG_HOME={Path.home()}/.config")):
        with serving(*setup, *more) as server:
            defaults = server.http.get("/props").json()["default_generation_settings"]["params"]
            assert (defaults["temperature"] == 0.25) == bool(more)
            assert ("is hidden from the engine" in str(server.model()["warnings"])) != bool(more)


def test_a_preset_may_hold_every_field_that_the_pin_reads():
    schema = (tiny_models.pinned_tree() / "tools/server/server-schema.cpp").read_text()
    read = set(re.findall(r'new field_\w+(?:<\w+>)?\("(\w+)"', schema))
    of_speech = {"speed", "loudness", "cfg_scale", "flow_steps"}
    not_for_a_preset = {"stream", "include_usage", "n_cmpl", "n_predict"}
    assert len(read) > 50 and read - KNOWN_FIELDS == of_speech | not_for_a_preset
