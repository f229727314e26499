"""Registering and planning engines that are not llama-server."""

import json
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onebit.builds import store
from onebit.engines import running
from onebit.engines.lucebox import planning
from onebit.engines.lucebox.planning import parse_usage
from tests.support import headers, lucebox, machines
from tests.support.chat_server import LUCEBOX_FLAGS
from tests.support.planning import call, plan, refusal, succeeds, value, warned


def add(line, name="other"):
    succeeds("engine", "add", name, "--kind", "OpenAI", "--command", line)


def test_placeholders_are_filled_once_and_leading_variables_are_set(tmp_path):
    model = headers.model(tmp_path / "a {ctx} b.gguf")
    add(
        f"SIZE={{ctx}} HF_TOKEN=secret AT={{host}}:{{port}} {sys.executable} {{model}} -n {{slots}} '{{\"a\": 1}}'"
    )
    planned = plan(model, "--engine", "other", "-np", "2", "-c", "4k", "--", "--more")
    assert planned["argv"] == [
        *("/usr/bin/env", "AT=127.0.0.1:{port}", sys.executable, str(model), "-n", "2", '{"a": 1}', "--more")
    ]
    assert planned["env"] == {"SIZE": "2048", "HF_TOKEN": "***"}
    assert planned["memory"]["kv_bytes"] == 8 * 4096 * 2 * 8 * 128 * 2
    assert "secret" not in repr(call("engine", "list"))


def test_a_model_that_is_no_gguf_goes_to_the_server_as_typed_and_has_the_stated_size(sysroot):
    machines.strix_halo(sysroot)
    add("sh {model} {port} {ctx}")
    assert "memory-unknown" in warned(plan("owner/weights", "--engine", "other"))
    planned = plan("owner/weights", "--engine", "other", "--memory-size", "20G")
    assert (planned["argv"][1], planned["memory"]["total_bytes"], warned(planned)) == (
        "owner/weights",
        20 << 30,
        set(),
    )
    assert "does not fit" in refusal(3, "owner/weights", "--engine", "other", "--memory-size", "200G")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("sh --port 80", "where the server listens"),
        ("sh {prot}", "Did you mean port?"),
        ("sh {port} | tee log", "no shell"),
        ("env --port ${PORT}", "{port}"),
        ("LD_LIBRARY_PATH=/opt/lib:$LD_LIBRARY_PATH sh {port}", "no shell"),
        ("env --threads $(nproc) {port}", "no shell"),
        ("sh '{port}", "not closed"),
        ("no-such-program {port}", "no program"),
        ("A={port}", "no program"),
    ],
)
def test_a_command_that_cannot_work_is_refused(line, said):
    assert said in refusal(2, "add", "other", "--kind", "openai", "--command", line, command="engine")


def test_a_command_may_be_pasted_with_its_continued_lines(tiny):
    add("sh \\\r\n  -c 'exec $SERVER' \\ \n  {port}")
    assert plan(tiny, "--engine", "other")["argv"][1:] == ["-c", "exec $SERVER", "{port}"]


def test_two_engines_never_get_one_port_although_the_first_has_not_opened_it_yet(monkeypatch):
    monkeypatch.setattr(running, "_unused_number", iter([1, 1, 2]).__next__)
    assert [running.free_port().number for _ in range(2)] == [1, 2]


def test_what_a_kind_cannot_do_is_refused_or_warned_of(tiny):
    add("sh {port} {ctx}")
    assert "--draft" in refusal(2, tiny, "--engine", "other", "--draft", tiny)
    assert "setting-not-used" in warned(plan(tiny, "--engine", "other", "--threads", "2"))
    assert "--engine other" in refusal(2, "use", "other", command="engine")
    assert store.current_names() == {}


def test_a_record_of_the_first_release_is_a_llama_server():
    record = {"format": 1, "name": "old", "binary": "/bin/sh", "devices": ["cpu"], "hashes": {}}
    (path := store.root() / "records/old.json").parent.mkdir(parents=True)
    path.write_text(json.dumps(record))
    assert store.use_engine("old").kind == "llama"


@pytest.fixture
def on_lucebox(tmp_path, monkeypatch):
    """Gives the arguments for a Lucebox whose usage text is given, so that no process is needed."""

    def arguments(program="luce_server", lacks=""):
        text = f"Usage: {program} <model.gguf> [options]\n{LUCEBOX_FLAGS}".replace(lacks, "")
        monkeypatch.setattr(planning, "read_usage", lambda *_: parse_usage(text))
        store.save_engine(store.EngineRecord("luce", Path("/bin/sh"), kind="lucebox", devices=("hip",)))
        return (lucebox.target(tmp_path), "--engine", "luce", "--draft", lucebox.draft(tmp_path))

    return arguments


@pytest.mark.parametrize(("program", "prefix"), [("luce_server", "LUCE_"), ("dflash_server", "DFLASH_")])
def test_the_concurrent_profile_gives_lucebox_three_speculating_lanes(on_lucebox, sysroot, program, prefix):
    machines.r9700_beside_igpu(sysroot)
    planned = plan(*on_lucebox(program), "--profile", "dflash2-concurrent")
    names = (
        "--max-concurrency --max-ctx --kv-pool-tokens --draft-block-size --draft-swa --cache-type-k".split()
    )
    assert [value(planned, name) for name in names] == ["3", "4096", "12288", "8", "2048", "q8_0"]
    assert planned["env"][f"{prefix}SAMPLED_VERIFY"] == "1" and "HIP_VISIBLE_DEVICES" in planned["env"]
    explained = {each["target"] for each in planned["reasons"] if each["why"]}
    assert {word for word in planned["argv"] if word.startswith("--")} <= explained
    assert not warned(planned) and store.current_names() == {}


def test_one_lane_gets_no_pool_and_no_speculation_gets_no_draft(on_lucebox):
    planned = plan(*on_lucebox(), "--spec", "none", "--", "--chunk=256")
    assert not {"--kv-pool-tokens", "--max-concurrency", "--draft"} & set(planned["argv"])
    assert (value(planned, "--chunk"), planned["speculation"]) == ("256", None)


def test_what_lucebox_would_trip_on_is_refused_before_a_start(on_lucebox, tmp_path):
    given = on_lucebox(lacks="--max-concurrency")
    assert "lacks --max-concurrency" in refusal(4, *given, "-np", "2")
    assert "Did you mean --chunk?" in refusal(2, *given, "--", "--chunks", "2")
    assert "--ctx-per-slot" in refusal(2, *given, "--", "--max-ctx", "2")
    assert "--device hip" in refusal(2, *given, "--device", "vulkan")
    (blob := tmp_path / "blob").symlink_to(given[0])
    assert "safetensors" in refusal(2, blob, *given[1:])
    lucebox.target(tmp_path, "qwen35moe")
    assert "dense qwen35" in refusal(2, *given, "-np", "2")
    lucebox.draft(tmp_path, dflash2=False)
    assert "not a DFlash2 draft" in refusal(2, *given, "-np", "2")
    lucebox.draft(tmp_path, "dflash")
    assert "made for llama.cpp" in refusal(2, *given)


@given(
    st.sets(st.text("ab-", max_size=6).map("--x{}".format)), st.sampled_from([" <N>  Text.\n  ", ", ", "|"])
)
def test_every_flag_of_a_usage_text_is_found(flags, between):
    flags |= {"--host", "--port", "--max-ctx"}
    assert parse_usage(f"Usage: a <model.gguf> [options]\n{between.join(sorted(flags))}").flags == flags
    assert parse_usage(between.join(sorted(flags))) is None
