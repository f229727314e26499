"""Presets: as people type them, on every API, and in place of profiles that differ only in sampling."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onebit.builds import store
from onebit.cli.main import run
from onebit.config import layers, profiles, yamlfile
from onebit.errors import UsageError
from onebit.server.plan_warnings import twin_notices
from tests.support.apis import adapted
from tests.support.conversations import WRITERS
from tests.support.planning import plan, refusal, write_profile
from tests.support.standin import standin

CHAT, MESSAGES, RESPONSES = WRITERS
ARGUMENTS = "chat_template_kwargs"


def read(text):
    path = yamlfile.Path("p.yaml")
    return layers.from_entries(yamlfile.parse(text, path), path, "profile").values["presets"]


def test_fields_get_their_types_and_their_usual_names():
    text = """
    presets:
      "qwen:fast":
        Defaults: {Temperature: .7, top-k: "20", n_predict: 32k, stop: 10, dry_base: 1.75, tag: "12"}
        force: {enable_thinking: OFF, reasoning_effort: off, top_p: null, chat_template_kwargs: {keep: yes}}
      bare:
    """
    assert read(text) == {
        "qwen:fast": {
            "defaults": {
                "temperature": 0.7,
                "top_k": 20,
                "max_tokens": 32768,
                "stop": ["10"],
                "dry_base": 1.75,
                "tag": "12",
            },
            "force": {
                ARGUMENTS: {"enable_thinking": False, "keep": True},
                "reasoning_effort": "none",
                "top_p": None,
            },
        },
        "bare": {},
    }


values = st.recursive(
    st.booleans()
    | st.integers(-(10**9), 10**9)
    | st.floats(-1e4, 1e4, width=16)
    | st.sampled_from(["no", "oN", "1", "09", "1e5", "1.5", "a b", "null"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=6,
)


@given(values)
def test_what_onebit_writes_it_reads_back(value):
    presets = {"p": {"force": {"json_schema": value}}}
    assert repr(read(yamlfile.dump({"presets": presets}))) == repr(presets)


@pytest.mark.parametrize(
    ("presets", "named"),
    [
        ("[a, b]", "a map"),
        ("{a: {temperature: 1}}", "under `defaults` or `force`"),
        ("{a: {force: [temperature]}}", "a.force"),
        ("{a: {force: {temperature: hot}}}", "a number, such as 0.7, for a.force.temperature"),
        ("{a: {force: {stream: true}}}", "only the client"),
        ("{a: {force: {max_tokens: 1, n_predict: 2}}}", "once"),
        ("{a: {}, A: {}}", "a name of its own"),
        (
            "{a: {force: {b0: &b0 [1, 1]"
            + "".join(f", b{n + 1}: &b{n + 1} [*b{n}, *b{n}]" for n in range(60))
            + "}}}",
            "10,000",
        ),
        (
            "{a: {force: {b0: &b0 [1]"
            + "".join(f", b{n + 1}: &b{n + 1} [[[[[[[[*b{n}]]]]]]]]" for n in range(48))
            + "}}}",
            "nest",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named(presets, named):
    with pytest.raises(UsageError) as caught:
        read(f"presets: {presets}")
    assert named in caught.value.hint


FIELDS = {"max_tokens": 5, "stop": ["x"], "seed": 1, "reasoning_effort": "low", ARGUMENTS: {"a": 1}}
NO_OPTIONS = ("model", "messages", "return_progress", "verbose", "response_fields")
CLIENTS = {
    CHAT: {"n_predict": 9, "stop": "y", "seed": 0, ARGUMENTS: {"a": 0, "reasoning_effort": "high"}},
    MESSAGES: {
        "max_tokens": 9,
        "extra_params": {"stop": "y", "seed": 0},
        "output_config": {"effort": "high"},
        ARGUMENTS: {"a": 0},
    },
    RESPONSES: {
        "max_tokens": 9,
        "stop": "y",
        "extra_params": {"seed": 0},
        "reasoning": {"effort": "high"},
        ARGUMENTS: {"a": 0},
    },
}


def under(preset, path, body, name="p", **settings):
    """The options that the engine gets."""
    sent, _ = adapted(
        path,
        body | {"model": name, "input" if path == RESPONSES else "messages": []},
        presets={"p": preset},
        **settings,
    )
    return {key: value for key, value in sent.items() if key not in NO_OPTIONS}


@pytest.mark.parametrize("path", WRITERS)
def test_defaults_fill_only_what_the_client_left_out_under_any_name(path):
    assert under({"defaults": FIELDS}, path, {}) == FIELDS
    assert under({"defaults": FIELDS}, path, CLIENTS[path]) == under({}, path, CLIENTS[path])


@pytest.mark.parametrize("path", WRITERS)
def test_force_replaces_the_clients_field_under_any_name_even_with_no_adapt(path):
    assert under({"force": FIELDS}, path, CLIENTS[path], adapt=False) == FIELDS
    assert under({"force": dict.fromkeys(FIELDS)}, path, CLIENTS[path]) == {}


def test_a_forced_template_argument_leaves_the_clients_others():
    body = {ARGUMENTS: {"a": 1}, "reasoning_effort": "none"}
    assert under({"force": {ARGUMENTS: {"enable_thinking": True}}}, CHAT, body) == {
        ARGUMENTS: {"a": 1, "enable_thinking": True}
    }


@pytest.mark.parametrize(
    ("thinking", "part", "value", "sent"),
    [
        ({"type": "disabled"}, "defaults", True, False),
        ({"type": "disabled"}, "force", True, True),
        ({"type": "enabled", "budget_tokens": 1024}, "defaults", False, True),
        ({"type": "enabled", "budget_tokens": 1024}, "force", False, False),
        ({"type": "adaptive"}, "defaults", False, False),
    ],
)
def test_the_messages_apis_own_thinking_switch_beats_a_default_and_yields_to_force(
    thinking, part, value, sent
):
    body = under({part: {ARGUMENTS: {"enable_thinking": value}}}, MESSAGES, {"thinking": thinking})
    assert body.get(ARGUMENTS, {}).get("enable_thinking") is sent


def test_a_forced_template_argument_is_not_lost_under_the_clients_extra_parameters():
    sent = under({"force": {ARGUMENTS: {"b": 2}}}, MESSAGES, {"extra_params": {ARGUMENTS: {"a": 1}}})
    assert sent == {ARGUMENTS: {"a": 1, "b": 2}}


@pytest.mark.parametrize(
    ("asked", "fallback", "used"),
    [
        ("P:latest", None, "p"),
        ("other", "p", "m"),
        ("unknown", None, "m"),
        ("unknown", "p", "p"),
        (None, None, "m"),
    ],
)
def test_a_preset_with_the_models_own_name_holds_for_its_other_names(asked, fallback, used):
    _, names = adapted(CHAT, {"model": asked or ""}, presets={"m": {}, "p": {}}, fallback_model=fallback)
    assert names == [f"preset={used}"]


def test_profiles_that_differ_only_in_request_fields_are_pointed_out():
    def plan(name, *words):
        return SimpleNamespace(
            name=name, argv=("server", "--alias", name, *words), env={}, model=SimpleNamespace(path="m")
        )

    plans = [
        plan("think", "-c", "8192", "--temp", "0.6", "--top-k", "20"),
        plan("long", "-c", "65536", "--temp", "0.6"),
        plan("quick", "-c", "8192", "--top-k", "20", "--reasoning", "off", "--temperature", "0.7"),
    ]
    (notice,) = twin_notices(plans)
    assert notice.message.startswith("think and quick differ only in enable_thinking, temperature,")


def test_a_merge_key_brings_in_another_presets_fields():
    text = """
    presets:
      a: {force: &cold {temperature: 0, top_k: 1}, defaults: &short {max_tokens: 9, top_k: 2}}
      b:
        force:
          temperature: 0.5
          <<: [*cold, *short]
    """
    assert read(text)["b"] == {"force": {"temperature": 0.5, "top_k": 1, "max_tokens": 9}}
    with pytest.raises(UsageError, match="line 1: `<<` takes a map"):
        read("presets: {a: {force: {<<: cold}}}")
    wide = ", ".join(f"k{at}: 1" for at in range(1000))
    with pytest.raises(UsageError, match="limit of 100,000 keys"):
        read(f"x: &wide {{{wide}}}\ny: {{<<: [{', '.join(['*wide'] * 1000)}]}}")


def test_a_field_that_the_engine_would_ignore_is_an_error(home, tiny, tmp_path):
    def profile(field):
        write_profile(home, "p", f"model: {tiny}\ndevice: cpu\npresets: {{cold: {{force: {{{field}: 0}}}}}}")
        return "--profile", "p"

    assert "Did you mean temperature?" in refusal(2, *profile("temprature"))
    assert plan(*profile("repetition_penalty"))  # Another engine's own name, for all that onebit knows.
    record = store.EngineRecord("pin", standin(tmp_path / "engine"), pin="upstream", devices=("cpu",))
    store.save_engine(record)
    assert "Did you mean repeat_penalty?" in refusal(2, *profile("repetition_penalty"), "--engine", "pin")
    assert plan(*profile("xtc_threshold"), "--engine", "pin")


def test_saving_over_a_profile_keeps_what_no_option_could_give_again(home, tiny, capsys):
    own = "keep_loaded: on\npresets: {cold: {force: {temperature: 0, stop: '10'}}}\ndescription: Mine"
    path = write_profile(home, "p", f"model: {tiny}\nparallel: 2\n{own}")
    before = profiles.stack("p").settings
    assert run(["profile", "save", "p", str(tiny), "--threads", "3", "--force"]) == 0
    assert profiles.stack("p").settings == replace(before, parallel=None, threads=3)
    assert (
        "It keeps its keep_loaded, presets, description.\nIt no longer sets parallel."
        in capsys.readouterr().err
    )
    path.write_text(f"{own}\nparalel: 2")
    assert run(["profile", "save", "p", str(tiny), "--force"]) == 0 and profiles.stack("p").settings.presets
    path.write_text(mistaken := own.replace("force", "forse"))
    assert run(["profile", "save", "p", str(tiny), "--force"]) == 2 and path.read_text() == mistaken
