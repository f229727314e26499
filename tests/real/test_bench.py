"""`onebit bench` on the real engine."""

from pathlib import Path

from onebit.config.files import sha256_file
from tests.support import tiny_models
from tests.support.cli import onebit_json


def test_a_draft_is_timed_against_its_control_and_the_report_names_what_ran(engine):
    model = tiny_models.model()
    report = onebit_json(
        "bench", model, "--llama-server", engine, "--device", "cpu", "--threads", 1, "-np", 2, "-c", 512,
        "--draft", model, "--env", "MY_TOKEN=s3cret", "--depth", 128,
        "--tokens", 32, "--concurrency", 2, "--lanes", "mixed", "--repeats", 1,
        "--env", "LLAMA_ARG_SPEC_ADAPTIVE=off",
    )  # fmt: skip
    cold, cached = report["lanes"]
    for lane in (cold, cached, cold["control"], cached["control"]):
        assert [each["completion_tokens"] for each in lane["samples"][0]["requests"]] == [32, 32]
    assert all(each["cached_tokens"] == 0 for each in cold["samples"][0]["requests"])
    assert all(each["cached_tokens"] > 90 for each in cached["samples"][0]["requests"])
    assert cold["acceptance"] and cached["acceptance"]
    assert cold["control"]["acceptance"] is None
    assert cold["speedup"] == cold["aggregate"]["median"] / cold["control"]["aggregate"]["median"]
    assert report["setup"]["model"]["hashes"] == {str(model): sha256_file(model)}
    for path in report["files"].values():
        text = Path(path).read_text()
        assert all(
            fact in text for fact in (sha256_file(engine), sha256_file(model), "draft-simple", "kernel")
        )
        assert "s3cret" not in text


def test_the_least_for_agents_is_what_the_engine_computes_for_one_conversation(engine):
    """With nothing to disturb it, the engine reuses all that it can. So the two counts must agree."""
    setup = (
        tiny_models.model(),
        "--llama-server",
        engine,
        "--device",
        "cpu",
        "--threads",
        1,
        "-np",
        1,
        "-c",
        1024,
    )
    report = onebit_json(
        "bench", *setup, "--workload", "agents", "--agents", 1, "--shapes", "in-turn", "--unit", 30
    )
    (run,) = report["shapes"][0]["samples"]
    assert run["counted_by"] == "engine"
    assert 1 <= run["ratio"] < 1.05
    assert 20 * 30 * 0.9 < run["least"] <= run["requests"][-1]["prompt_tokens"]
