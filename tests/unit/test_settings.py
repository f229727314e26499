"""Typed values, YAML files, layers, profiles and `onebit config`."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from onebit.config import folders, profiles, values, yamlfile
from onebit.config.layers import from_entries
from onebit.config.schema import OPTIONS, json_schema
from onebit.errors import UsageError
from tests.support.planning import plan, refusal, value, write_profile

CLEAN = "device: hip\nflash_attn: off\nctx_size: 32k\nenv:\n  HSA_OVERRIDE_GFX_VERSION: 11.5.1\n  B: 1.10\n  C: no\n"


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.encode(),
        b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace(" ", "\xa0").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("device: hip", "Device: ROCm").replace("flash_attn: off", "flash-attn: False").encode(),
        ("---\n# mine\n" + CLEAN.replace("32k", "32,768  # tokens") + "\n\n---\n").encode(),
        CLEAN.replace("32k", "'32 K'").replace("flash_attn", "--flash-attn").encode(),
    ],
)
def test_a_typed_file_means_what_was_typed(home, tiny, typed):
    write_profile(home, "p", typed)
    found = plan(tiny, "--profile", "P")
    assert (found["device"], value(found, "-fa"), value(found, "-c")) == ("hip", "off", "32768")
    assert [found["env"][name] for name in ("HSA_OVERRIDE_GFX_VERSION", "B", "C")] == ["11.5.1", "1.10", "no"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("device: cpu\nenv:\n\tA: b\n", "line 3 (at A): a tab"),
        ("parallel: 2\n\nparallel: 3\n", "line 3: parallel is set again, after line 1"),
        ("ctx_size: 2k\nCtx-Size: 3k\n", "line 2: ctx_size repeats ctx_size of line 1"),
        ("ctx_size: 2k\nctx_per_slot: 3k\n", "line 2: ctx_per_slot repeats ctx_size"),
        ("device: cpu\nparalel: 3\n", "line 2: 'paralel' is not a setting. Did you mean parallel?"),
        ("ctx_size: 32.768\n", "line 1: ctx_size cannot be '32.768'"),
        ("device:cpu\n", "line 1: expected `key: value`"),
        ("args: --seed '1\n", "line 1: args is not valid"),
        ("format: 2\nnew_key: 1\n", "has format 2"),
        ("a: " + "[" * 100000, "nesting is deeper than the limit of 16"),
        ("#" * 300000, "larger than the limit"),
    ],
    ids=range(11),
)
def test_a_bad_file_names_file_line_and_key(home, tiny, text, expected):
    path = write_profile(home, "p", text)
    message = refusal(2, tiny, "--profile", "p")
    assert str(path) in message
    assert expected in message


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (values.count, "1.5k", 1536),
        (values.count, "1M", 1048576),
        (values.mebibytes, "18 GiB", 18432),
        (values.mebibytes, "4096", 4096),
        (values.mebibytes, "off", 0),
        (values.seconds, "5m", 300),
        (values.seconds, "0.5", 0.5),
    ],
)
def test_quantities(parse, text, expected):
    assert parse(text) == expected


@given(
    st.sampled_from(sorted(OPTIONS)),
    st.text(" -:,.[]{}'\"#&*!|>~=\n\t019kKgamono", max_size=20) | st.text(max_size=20),
)
def test_any_yaml_is_read_or_refused_with_a_hint(key, text):
    try:
        layer = from_entries(yamlfile.parse(f"{key}: {text}", Path("/p.yaml")), Path("/p.yaml"), "p")
    except UsageError as error:
        assert "/p.yaml" in error.message
        assert error.hint
    else:
        assert layer.values.keys() <= OPTIONS.keys()


@given(
    st.lists(
        st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=12), max_size=4
    )
)
def test_any_argument_survives_a_profile(words):
    assert yamlfile.parse(yamlfile.dump({"args": words}), Path("p"))[0].value == words


def test_layers_and_their_sources(home, tiny):
    (home / "config.yaml").write_text(
        "threads: 3\nctx_size: 1024\nparallel: 8\nenv: {A: config, B: config}\n"
    )
    write_profile(home, "base", "ctx_per_slot: 2k\nparallel: 2\nargs: --temp 0.1 --top-k 5\n")
    write_profile(home, "mine", "extends: base\ndevice: cpu\nargs: [--temperature, '0.2']\nenv: {B: null}\n")
    found = plan(tiny, "--profile", "mine", "-np", "3")
    sources = {each["target"]: (each["value"], each["source"]) for each in found["reasons"]}
    assert sources["-t"] == ("3", "config.yaml")
    assert sources["-np"] == ("3", "command line")
    assert sources["-c"] == ("6144", "profile base")
    assert sources["--temperature"] == ("0.2", "profile mine")
    assert "--temp" not in sources
    assert (sources["A"], sources["B"]) == (("config", "config.yaml"), (None, "profile mine"))


def test_profiles_that_extend_in_a_circle(home, tiny):
    write_profile(home, "a", "extends: b")
    write_profile(home, "b", "extends: [a]")
    assert "a -> b -> a" in refusal(2, tiny, "--profile", "a")


def test_a_profile_can_extend_the_shipped_one_that_it_hides(home, tiny):
    write_profile(home, "strix-halo-hrx", "extends: strix-halo-hrx\nparallel: 2")
    found = plan(tiny, "--profile", "strix-halo-hrx")
    assert (found["device"], found["slots"]) == ("hrx", 2)


def test_the_published_schema_accepts_every_shipped_profile():
    schema = json.loads(folders.shipped("profiles/schema.json").read_text())
    assert schema == json_schema()
    assert len(profiles.shipped()) == 5
    for path in profiles.shipped().values():
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
