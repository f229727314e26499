"""Ollama's models in the library."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from onebit.models import library
from tests.support import headers, ollama_store
from tests.support.planning import call, plan, refusal, value, warned

TEMPLATE = {"tokenizer.chat_template": "{{ messages }}"}


def listed():
    return {each["name"]: each for each in call("models")[1]["models"]}


@pytest.fixture
def weights(tmp_path):
    return headers.model(tmp_path / "w.gguf", gib=0, general=TEMPLATE)


def test_they_are_listed_and_served_under_their_own_names(tmp_path, weights):
    blob = ollama_store.add("qwen3/latest", model=weights, system="Be brief.")["model"]
    for name in ("qwen3/4b", "registry.ollama.ai/ann/tuned/v1", "hf.co/org/Model-GGUF/Q4_K_M"):
        ollama_store.add(name, model=weights)
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "ollama").rglob("*")}
    names = {"qwen3:latest", "qwen3:4b", "ann/tuned:v1", "hf.co/org/Model-GGUF:Q4_K_M"}
    assert {name: (e["source"], e["role"]) for name, e in listed().items()} == dict.fromkeys(
        names, ("ollama", "chat")
    )
    for name in names:
        assert (plan(name)["name"], value(plan(name), "-m")) == (name, str(blob))
    assert {each["name"] for each in plan("--all")["plans"]} == names
    assert "Did you mean qwen3:4b" in refusal(2, "qwen3:5b")
    assert "ollama rm qwen3:4b" in refusal(2, "remove", "qwen3:4b", "--yes", command="models")
    assert "ollama rm" in refusal(2, "remove", blob, "--yes", command="models")
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "ollama").rglob("*")} == before


def test_the_manifests_projector_is_used(tmp_path, weights):
    blobs = ollama_store.add("llava/7b", model=weights, projector=headers.projector(tmp_path / "p.gguf"))
    assert plan("llava:7b")["mmproj"] == plan("--all")["plans"][0]["mmproj"] == str(blobs["projector"])
    assert plan("llava:7b", "--mmproj", "none")["mmproj"] is None


def test_they_do_not_spoil_the_default(home, weights):
    ollama_store.add("qwen3/latest", model=weights)
    assert plan()["name"] == "qwen3:latest"
    headers.model(home / "models/mine.gguf")
    assert plan()["name"] == "mine"


@pytest.mark.parametrize(
    ("header", "reason"),
    [
        ({"architecture": "gptoss"}, "gptoss is Ollama's own name"),
        ({"tensors": [("v.blk.0.attn_q.weight", (32, 32), headers.F16)]}, "packed into"),
        ({"keys": {"vision.block_count": 27}}, "packed into"),
        ({"architecture": "qwen3next", "tensors": [("blk.0.ssm_dt", (32,), headers.F32)]}, "own names"),
        ({"general": {}}, "chat template"),
    ],
)
def test_a_file_that_only_ollama_can_load_is_marked_with_the_reason(tmp_path, header, reason):
    ollama_store.add(
        "odd/latest", model=headers.model(tmp_path / "w.gguf", gib=0, **{"general": TEMPLATE} | header)
    )
    found = listed()["odd:latest"]
    assert reason in found["problem"] and found["role"] is None and found["size_bytes"]
    assert reason in refusal(2, "odd")


def test_one_bad_manifest_does_not_hide_the_others(weights):
    ollama_store.add("good/latest", model=weights)
    ollama_store.add("tuned/latest", model=weights, adapter="lora")
    ollama_store.add("mlx/latest", tensor="weights")
    ollama_store.add("big/cloud")
    ollama_store.add("gone/latest", model="weights")["model"].unlink()
    escape = {"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:../../w"}]}
    ollama_store.add("odd/latest")["manifest"].write_text(json.dumps(escape))
    problems = {name.partition(":")[0]: each["problem"] for name, each in listed().items()}
    assert problems.pop("good") is None
    reasons = {"tuned": "LoRA", "mlx": "not GGUF", "big": "no weights", "gone": "no such", "odd": "damaged"}
    assert all(reasons[name] in problems[name] for name in reasons), problems


_JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "model", "sha256:" + "0" * 64]),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.sampled_from(["layers", "digest", "mediaType"]), inner)
    ),
    max_leaves=6,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(_JSON | st.builds(lambda layer: {"layers": [layer]}, _JSON))
def test_any_json_as_a_manifest_is_listed_as_unusable(document):
    ollama_store.add("odd/latest")["manifest"].write_text(json.dumps(document))
    assert [bool(entry.problem) for entry in library.scan(())] == [True]


def test_of_a_modelfiles_parameters_only_those_for_loading_are_warned_of(weights):
    ollama_store.add("small/latest", model=weights, params='{"num_ctx": 64, "top_k": 1}')
    ollama_store.add("cold/latest", model=weights, params='{"top_k": 1}', system="Be brief.")
    ollama_store.add("broken/latest", model=weights, params="{")
    (warning,) = [each for each in plan("small")["warnings"] if each["id"] == "ollama-modelfile"]
    assert "num_ctx" in warning["message"] and "top_k" not in warning["message"]
    assert "ollama-modelfile" not in warned(plan("cold"))
    assert "ollama pull broken:latest" in refusal(2, "broken")


def test_the_manifests_of_ollama_0_40_are_read_and_win_over_older_copies(tmp_path, weights):
    other = headers.model(tmp_path / "other.gguf", gib=0, general=TEMPLATE | {"general.name": "Other"})
    ollama_store.add("plain/latest", model=other)
    blob = ollama_store.add_v2("ollama.com/library/plain/latest", llamacpp={"model": weights})["llamacpp"][
        "model"
    ]
    runners = {"mlx": {"tensor": "Not GGUF."}, "ggml": {"model": other}, "llamacpp": {"model": weights}}
    ollama_store.add_v2("ollama.com/ann/listed/v1", absent=None, **runners)
    ollama_store.add_v2("localhost%3A5000/ann/apple/v1", mlx=runners["mlx"], llamacpp=None)
    assert set(listed()) == {"plain:latest", "ann/listed:v1", "localhost:5000/ann/apple:v1"}
    assert value(plan("plain"), "-m") == value(plan("ann/listed:v1"), "-m") == str(blob)
    assert "not GGUF" in refusal(2, "localhost:5000/ann/apple:v1")
