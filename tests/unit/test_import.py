"""`onebit import`: what each format becomes, and what never happens on the way."""

import shlex

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from onebit.config import profiles
from onebit.engines.llama.planning.flag_table import BUILT_IN
from onebit.manage.importers import importing
from tests.support import headers, machines
from tests.support.planning import call, plan, value, write_profile


@pytest.fixture
def run(tmp_path, tiny, monkeypatch):
    """Imports a text that lies beside models/tiny.gguf, with an engine that has the flags which onebit knows."""
    monkeypatch.setattr(importing, "_our_engine", lambda: BUILT_IN)

    def imported(name, text, *options, code=0):
        (path := tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        status, report = call("import", path, *options)
        assert status == code, report
        return report

    return imported


def models(report):
    return {each["name"]: each for each in report["models"]}


def saved(name):
    return profiles.stack(name).settings


def changed(model):
    """What was left out or altered, less the flags that the plan adds."""
    return {each["what"]: each["why"] for each in model["changes"] if "onebit adds it" not in each["why"]}


def swap(*commands):
    return "models:\n" + "".join(f"  m{at}:\n    cmd: >-\n      {each}\n" for at, each in enumerate(commands))


SWAP = """\
globalTTL: 600
apiKeys: [sk-file-secret]
macros:
  server: |
    taskset -c 0-7 /opt/llama-server --port ${PORT}
    # A comment's quote opens nothing.
    --api-key -sk-flag-secret -hft ${env.HF_TOKEN}
  context: 4096
models:
  "owner/coder:30b": &coder
    macros: {context: 2048}
    cmd: |
      ${server} -m models/tiny.gguf -c ${context} -np 2 -ngl 999 -fa 1 \\
        -ctk q8_0 -ctv q8_0 --top_p 0.8 --ctx-sizee 1 --fork-only 2
    env: ["HSA_ENABLE_SDMA=0", "HF_TOKEN=hf_env_secret", "HF_TOKEN_READ=hf_secret", "LLAMA_ARG_THREADS=3"]
    ttl: 60
    aliases: [gpt-4o]
    filters:
      stripParams: "temperature, top_k"
      setParams: {stop: ["1"], stream: true}
      setParamsByID:
        "${MODEL_ID}:think": {temperature: 1.0, chat_template_kwargs: {enable_thinking: true}}
  copy:
    <<: *coder
    aliases: [GPT-4o]
    ttl: -1
    filters: {}
  remote: {cmd: "${server} -hf owner/repo -hff model-Q6_K.gguf", ttl: 0}
  broken: {cmd: "${server} -m 'models/tiny.gguf"}
  boxed:
    cmd: docker run --rm -d -p ${PORT}:8000 -e HF_TOKEN=hf_box_secret image --api-key sk-box-secret --port 8000
groups:
  always: {persistent: true, members: [copy]}
hooks: {on_startup: {preload: [gpt-4o, absent]}}
"""


def test_a_llama_swap_file_moves_with_its_names_variables_idle_times_and_presets(run, tiny):
    report = run("config.yaml", SWAP)
    coder = saved("owner-coder-30b")
    assert (coder.model, coder.alias) == (str(tiny), ("owner/coder:30b", "gpt-4o"))
    assert (coder.ctx_size, coder.parallel, coder.threads, coder.cache_type) == (2048, 2, 3, "q8_0")
    assert (coder.args, coder.env) == (("--top-p", "0.8"), {"HSA_ENABLE_SDMA": "0"})
    assert (coder.idle_unload, coder.preload, coder.keep_loaded) == (60, True, False)
    common = {"temperature": None, "top_k": None, "stop": ["1"]}
    assert {name: each["force"] for name, each in coder.presets.items()} == {
        "owner/coder:30b": common,
        "gpt-4o": common,
        "owner/coder:30b:think": common
        | {"temperature": 1.0, "chat_template_kwargs": {"enable_thinking": True}},
    }
    assert (saved("copy").alias, saved("copy").idle_unload, saved("copy").keep_loaded) == (
        ("copy",),
        600,
        True,
    )
    assert (saved("remote").model, saved("remote").idle_unload) == ("owner/repo:Q6_K", 0)

    found = models(report)
    assert found["owner/coder:30b"]["detail"] == "cpu, 2 x 1024 tokens"
    why = changed(found["owner/coder:30b"])
    assert {"taskset", "--api-key", "-hft", "HF_TOKEN", "--fork-only", "filters: stream"} < set(why)
    assert "Did you mean --ctx-size?" in why["--ctx-sizee"]
    assert found["remote"]["commands"] == ["onebit pull owner/repo:Q6_K"]
    assert (found["broken"]["result"], found["boxed"]["result"]) == ("not moved", "not moved")
    assert shlex.split(found["boxed"]["commands"][0])[-1] == (
        "docker run --rm -p {host}:{port}:8000 -e HF_TOKEN image --port 8000"
    )
    assert set(changed(report)) == {"apiKeys", "groups", "preload: absent"}
    assert report["command"] == "onebit serve --all"


def test_filters_that_yield_to_the_client_or_name_one_template_argument_mean_the_same(run):
    text = """\
models:
  a:
    cmd: llama-server -m models/tiny.gguf
    filters:
      stripParams: top_k, chat_template_kwargs.style
      setParams: {"temperature?": 0.7, "top_k?": 20, min_p: 0, "response_format.type": text}
      setParamsByID:
        "a:think": {"temperature?": 1, "min_p?": 1, chat_template_kwargs.enable_thinking: true}
"""
    assert set(changed(models(run("a.yaml", text))["a"])) == {"filters: response_format.type"}
    defaults, forced = {"temperature": 0.7}, {"top_k": 20, "min_p": 0}
    assert saved("a").presets == {
        "a": {"defaults": defaults, "force": forced | {"chat_template_kwargs": {"style": None}}},
        "a:think": {
            "defaults": defaults,
            "force": forced | {"chat_template_kwargs": {"style": None, "enable_thinking": True}},
        },
    }


def test_groups_under_routing_and_aliases_with_an_id_move_too(run):
    text = "models: {a: {cmd: llama-server -m models/tiny.gguf, aliases: [b, {id: c}], tags: [x]}}\n"
    text += "routing: {router: {settings: {groups: {always: {persistent: true, members: [a]}}}}}"
    assert not changed(models(run("a.yaml", text))["a"])
    assert (saved("a").alias, saved("a").keep_loaded) == (("a", "b", "c"), True)


def test_a_model_from_the_hub_is_found_in_the_cache_that_the_file_names(run, tmp_path):
    headers.model(tmp_path / "big/hub/models--owner--repo/snapshots/1/tiny-Q8_0.gguf")
    report = run("start.sh", f"export HF_HOME={tmp_path}/big\nllama-server -hf owner/repo:Q8_0 -a mine")
    assert models(report)["mine"]["can_serve"]


def test_only_the_flags_that_take_a_path_get_one(run, tmp_path):
    (tmp_path / "qwen3.5").mkdir()
    run("start.sh", "llama-server -m models/tiny.gguf -a qwen3.5 --slot-save-path slots --lora a.gguf,b.gguf")
    assert saved("qwen3.5").alias == ("qwen3.5",)
    assert saved("qwen3.5").args[1::2] == (f"{tmp_path}/slots", f"{tmp_path}/a.gguf,{tmp_path}/b.gguf")


@pytest.mark.parametrize(
    ("line", "listed"),
    [
        ("screen -dmS llm llama-server -m models/tiny.gguf", []),
        ("/usr/bin/time -v nice -n 5 llama-server -m models/tiny.gguf", ["nice"]),
        ("distrobox enter box -- sh -c 'llama-server -m models/tiny.gguf'", ["distrobox"]),
        ("toolbox run -c llama-server-box llama-server -m models/tiny.gguf", ["toolbox"]),
        ("~/bin/llama serve -m models/tiny.gguf", []),
        ("bash -lc 'cd models && exec llama-server --model=tiny.gguf --port ${PORT}'", []),
    ],
)
def test_llama_server_is_found_however_it_is_started(run, tiny, line, listed):
    for name, text in (("a.sh", f"echo Starting llama-server -m x.gguf\n{line}"), ("a.yaml", swap(line))):
        (model,) = run(name, text, "--dry-run")["models"]
        assert (model["settings"]["model"], list(changed(model))) == (str(tiny), listed)


@pytest.mark.parametrize(
    "start",
    [
        "podman run --rm --network=host -v DIR:/w -e A=1 image:latest llama-server --port ${PORT} -m /w/tiny.gguf",
        "sudo docker run -m 9g -it -v /other:/ -v DIR:/w:ro -w /w --env=A=1 -p 81:80 image -m tiny.gguf",
        "docker run --mount type=bind,src=DIR,dst=/w -e A=1 -e LLAMA_ARG_MODEL=/w/tiny.gguf x/llama.cpp:server",
        "docker run -v ./models:/w -e A=1 -e LIBS=/usr/x --entrypoint /app/llama-server image -m /w/tiny.gguf",
    ],
)
def test_the_llama_server_inside_a_container_moves_whole(run, tiny, start):
    line = start.replace("DIR", str(tiny.parent)) + " -c 4096 -ctk q8_0 -ctv q8_0 --temp 0.3 --lora /w/a.gguf"
    run("a.yaml", swap(line))
    moved = saved("m0")
    assert (moved.model, moved.ctx_size, moved.cache_type, moved.env) == (str(tiny), 4096, "q8_0", {"A": "1"})
    assert (moved.args, moved.llama_server) == (("--temp", "0.3", "--lora", f"{tiny.parent}/a.gguf"), None)


def test_a_scripts_container_keeps_its_published_port(run, tiny):
    report = run("a.sh", f"docker run -p 9000:8080 -v {tiny.parent}:/m image -m /m/tiny.gguf --port 8080")
    assert report["command"] == "onebit serve --profile tiny --port 9000"


@pytest.mark.parametrize("options", ["", "-v volume:/m", "-v /m:/m --env-file .env"])
def test_a_container_that_holds_what_onebit_cannot_see_is_served_as_it_is(run, options):
    line = f"docker run {options} -p ${{PORT}}:80 image -m /m/a.gguf --ctx-size=8192 -np 2"
    (model,) = run("a.yaml", swap(line), code=2)["models"]
    assert "-p {host}:{port}:80 image -m /m/a.gguf" in model["commands"][0]
    assert model["commands"][1] == "onebit profile save m0 m0 --engine m0 --ctx-size 8192 --parallel 2"


@pytest.mark.parametrize(
    "start",
    ["bash ./start-chat.sh", "sh -e ./chat.sh", "./llama-server.sh --port", "bash ./run-llama-server.sh"],
)
def test_a_script_behind_llama_swap_gets_an_engine_line_that_works_from_any_folder(run, tmp_path, start):
    (file := tmp_path / start.partition("./")[2].split()[0]).write_text("#!/bin/sh\n")
    file.chmod(0o755)
    (model,) = run("a.yaml", swap(start + " ${PORT}"), code=2)["models"]
    status, engine = call(*shlex.split(model["commands"][0])[1:])
    assert status == 0 and str(file) in engine["command"] and engine["command"][-1] == "{port}"


@pytest.mark.parametrize(
    ("start", "device"),
    [
        ("/opt/llama/build-rocm/bin/llama-server", "hip"),
        ("/opt/Vulkan_build/llama-server", "vulkan"),
        ("toolbox run -c llama-rocm-7.1 llama-server", "hip"),
        ("docker run -v /:/ x/llama.cpp:server-rocm", "hip"),
        ("./vulkan/llama-server", "hip"),
        ("/home/philip/llama-server", "auto"),
        ("/opt/rocm-or-vulkan/llama-server", "auto"),
    ],
)
def test_a_model_stays_on_the_back_end_that_its_binary_was_built_for(
    run, tmp_path, tiny, sysroot, start, device
):
    machines.strix_halo(sysroot)
    (tmp_path / "vulkan").mkdir()
    for name in ("llama-server", "libggml-hip.so"):
        (tmp_path / "vulkan" / name).touch(0o755)
    (model,) = run("a.yaml", swap(f"{start} -m {tiny}"))["models"]
    assert saved("m0").device == device
    assert ("device" in changed(model)) == ("philip" not in start)
    if device != "auto" and not saved("m0").llama_server:
        assert f"`onebit build --device {device}`" in changed(model)["engine"]


@pytest.mark.parametrize("layers", ["n-gpu-layers = -1", "ngl = auto", ""])
def test_a_model_too_large_for_its_gpu_is_left_to_the_engine_as_before(run, tmp_path, sysroot, layers):
    machines.r9700_beside_igpu(sysroot)
    headers.model(tmp_path / "dense.gguf", gib=40, layers=40)
    assert run("a.ini", f"[dense]\nmodel = dense.gguf\nc = 4096\n{layers}")["models"][0]["can_serve"]
    assert saved("dense").gpu_layers == "auto" and value(plan("--profile", "dense"), "-fit") == "on"


def test_each_default_that_onebit_changes_is_listed(run, tmp_path):
    tensors = [("blk.7.nextn.eh_proj.weight", (1024,), headers.F16)]
    headers.model(tmp_path / "mtp.gguf", keys={"nextn_predict_layers": 1}, tensors=tensors)
    line = "llama-server -m mtp.gguf -c 512 --spec-type draft-mtp"
    left, stated = run("a.yaml", swap(line, f"{line} -np 1 --spec-draft-n-max 3"))["models"]
    more = {each["what"] for each in left["changes"]} - {each["what"] for each in stated["changes"]}
    assert more == {"-np 1", "--spec-draft-n-max 2"}


def test_a_later_filter_replaces_a_whole_map_and_a_dotted_one_adds_to_it(run):
    text = """\
    filters:
      setParams: {chat_template_kwargs: {enable_thinking: false, reasoning_effort: low}}
      setParamsByID:
        whole: {chat_template_kwargs: {style: a}}
        part: {chat_template_kwargs.style: a}
        yields: {"chat_template_kwargs?": {style: a}}
      setParamsByMatch: []
"""
    (model,) = run("a.yaml", swap("llama-server -m models/tiny.gguf") + text)["models"]
    common = {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}
    assert saved("m0").presets == {
        "m0": {"force": common},
        "whole": {"force": {"chat_template_kwargs": {"style": "a"}}},
        "part": {"force": common | {"chat_template_kwargs": {"enable_thinking": False, "style": "a"}}},
        "yields": {"force": common},
    }
    assert set(changed(model)) == {"filters: chat_template_kwargs", "filters: setparamsbymatch"}


@pytest.mark.parametrize(
    ("section", "names"),
    [
        ("acme/Tiny-GGUF:UD-Q4_K_XL", ("acme/Tiny-GGUF:UD-Q4_K_XL", "acme/Tiny-GGUF:Q4_K_XL")),
        ("qwen:3.5-think", ("qwen:3.5-think", "qwen:THINK")),
        ("tiny:q8_0", ("tiny:q8_0",)),
        ("tiny-q8_0", ("tiny-q8_0",)),
    ],
)
def test_a_section_answers_to_the_name_that_the_router_gave_it(run, section, names):
    (model,) = run("a.ini", f"[{section}]\nmodel = models/tiny.gguf")["models"]
    assert saved(model["profile"]).alias == names


def test_values_that_only_look_like_flags_or_keys_stay(run):
    args = ("-r", "-END", "--override-kv", "tokenizer.ggml.add_bos_token=bool:false", "-ot", "token_embd=CPU")
    run("a.sh", f"llama-server -m models/tiny.gguf {' '.join(args)} -fa")
    assert (saved("tiny").args, saved("tiny").flash_attn) == (args, "on")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("/bin/sd-server --listen-port ${PORT}", "for pictures"),
        ("ssh box llama-server -m x.gguf --port ${PORT}", "another machine"),
        ("sh -c 'cd /x && vllm serve x --api-key sk-secret --port ${PORT}'", "never copied"),
        ("vllm serve x --api-key sk-secret sk-other-secret --port ${PORT}", "never copied"),
        ("bash -c 'source rocm.sh && llama-server -m a.gguf'", "line 1: onebit does not follow `source`"),
        ("env -u A llama-server -m a.gguf", "--pid"),
        ("server --port ${PORT} --hf_token hf_secret", "never copied"),
        ("server --admin-api-key=sk-secret --port ${PORT}", "never copied"),
        ("sh -c 'cd /x && server --password secret --port ${PORT}'", "never copied"),
    ],
)
def test_no_command_is_offered_that_could_not_serve_the_model_or_that_holds_a_key(run, line, said):
    (model,) = run("a.yaml", f"models:\n  a:\n    cmd: {line}", code=2)["models"]
    assert said in model["detail"] and not model["commands"]


def test_a_switch_that_is_named_like_a_key_stays_in_the_command(run):
    (model,) = run("a.yaml", "models:\n  a:\n    cmd: server --add-bos-token --port ${PORT}", code=2)[
        "models"
    ]
    assert "server --add-bos-token --port {port}" in model["commands"][0]


def test_no_key_is_copied_or_shown(run, home, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_exported_secret")
    report = run("config.yaml", SWAP)
    assert "secret" not in repr(report) + "".join(path.read_text() for path in home.glob("profiles/*"))


@pytest.mark.parametrize(
    "encode",
    [lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), lambda text: text.encode("utf-16")],
)
def test_a_file_from_windows_and_without_its_suffix_gives_the_same(run, encode):
    assert run("config", encode(SWAP), "--dry-run") == run("config.yaml", SWAP, "--dry-run")


def test_nothing_is_written_in_a_dry_run_or_overwritten_unasked(run, home):
    text = "models: {a: {cmd: llama-server -m models/tiny.gguf}, b: {cmd: llama-server -m models/tiny.gguf}}"
    run("a.yaml", text, "--dry-run")
    assert not profiles.own()
    mine = write_profile(home, "A", "parallel: 7\n")
    assert [each["result"] for each in run("a.yaml", text)["models"]] == ["exists", "moved"]
    assert mine.read_text() == "parallel: 7\n"
    report = run("a.yaml", text, "--force")
    assert [each["result"] for each in report["models"]] == ["moved", "unchanged"]
    assert report["command"] == "onebit serve --profile a --profile b" and saved("a").parallel is None


def test_a_forks_binary_is_kept_with_its_flags_and_is_never_run(run, tmp_path):
    (binary := tmp_path / "llama-server").write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    binary.chmod(0o755)
    text = "LD_LIBRARY_PATH=/fork ./llama-server -m models/tiny.gguf --fork-only 2"
    assert models(run("start.sh", text))["tiny"]["can_serve"]
    kept = saved("tiny")
    assert (kept.llama_server, kept.args, kept.env) == (
        str(binary),
        ("--fork-only", "2"),
        {"LD_LIBRARY_PATH": "/fork"},
    )
    assert not (tmp_path / "ran").exists()


def test_a_projector_that_the_file_did_not_load_is_not_loaded(run, tiny):
    headers.projector(tiny.with_name("mmproj-tiny.gguf"))
    run("start.sh", "llama-server -m models/tiny.gguf")
    assert saved("tiny").mmproj == "none"


PRESET = """\
version = 1
threads = 9
[*]
c = 2048 ; for all
mlock = true
[qwen@think one]
model = ./models/tiny.gguf
temp = 0.6
chat-template-kwargs = {"enable_thinking":true} # a comment
load-on-startup = true
[qwen@fast]
m = "models/tiny.gguf"
top-k = 20
[other]
LLAMA_ARG_MODEL = models/tiny.gguf
ctx-size = 512
mlock = off
no-jinja = true
no-warmup = false
n-gpu-layers = -1
[owner/repo:Q8_0]
"""


def test_a_router_preset_is_read_as_the_router_reads_it(run, tiny):
    report = run("models.ini", PRESET)
    assert [each["result"] for each in report["models"]] == ["moved", "preset", "moved", "moved"]
    shared = saved("qwen-think-one")
    assert (shared.model, shared.ctx_size, shared.threads, shared.args) == (
        str(tiny),
        2048,
        None,
        ("--mlock",),
    )
    assert shared.preload and shared.presets == {
        "qwen@think one": {
            "defaults": {"temperature": 0.6, "chat_template_kwargs": {"enable_thinking": True}}
        },
        "qwen@fast": {"defaults": {"top_k": 20}},
    }
    other = saved("other")
    assert (other.ctx_size, other.gpu_layers, other.args) == (512, "auto", ("--no-jinja", "--warmup"))
    assert saved("owner-repo-Q8_0").model == "owner/repo:Q8_0"
    assert "keys before the first section" in changed(report)


SCRIPT = """\
#!/usr/bin/env bash
set -euo pipefail
HERE="$(cd "$(dirname "$0")" && pwd)"
cd "$HERE/models" || exit 1
export GGML_VK_VISIBLE_DEVICES=0 CTX="${CTX:-1024}"
ARGS=(
  --jinja  # it's needed
  --chat-template-kwargs '{"a": "b c"}'
)
ARGS+=(--temp 0.6)
pkill llama-server || true
nohup llama-server -m tiny.gguf -c $CTX --api-key "$LLAMA_KEY" \\
  "${ARGS[@]}" --host 0.0.0.0 --port ${PORT:-9001} "$@" > log 2>&1 &
echo $! > pid
"""


def test_a_straight_line_script_moves_and_lists_what_it_took_to_be_empty(run, tiny):
    report = run("start.sh", SCRIPT)
    assert report["command"] == "onebit serve --profile tiny --port 9001"
    moved = saved("tiny")
    assert (moved.model, moved.ctx_size) == (str(tiny), 1024)
    assert moved.args == ("--jinja", "--chat-template-kwargs", '{"a": "b c"}', "--temp", "0.6")
    assert moved.env == {"GGML_VK_VISIBLE_DEVICES": "0", "CTX": "1024"}
    assert set(changed(models(report)["tiny"])) == {"$CTX", "$PORT", "$@", "--api-key"}
    assert "--host" in changed(report)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ('[ "$1" = big ] && C=2048', "`[`"),
        ("test -f big || C=2048", "`test`"),
        ("pkill x && C=2048", "`&&`"),
        ("C=2048 &", "`&`"),
        ("if true; then C=2048; fi", "`if`"),
        ("case $1 in a) C=1;; esac", "`case`"),
        ("for C in 1 2; do :; done", "`for`"),
        ("source more.sh", "`source`"),
        ("big() { C=2048; }", "`()`"),
        ("C=$(nproc)", "`$(`"),
        ("C=$((C * 2))", "`$(`"),
        ("C=$OTHER", "$OTHER is not known"),
        ("export C={1,2}", "`{`"),
        ("V=C=1; $V llama-server -m a.gguf", "`$V`"),
        ("L=(a) b)", "`)`"),
        ("echo 1)", "`)`"),
        ("export L=(a b)", "`(`"),
        ("cd nowhere", "not there"),
        ("sudo sysctl vm.swappiness=1", "`sudo`"),
        ("llama-server -m *.gguf", "`*`"),
        ("llama-server -m a.gguf & llama-server -m b.gguf", "one launch"),
    ],
)
def test_any_other_line_of_a_script_is_named_and_nothing_is_saved(run, line, named):
    error = run("a.sh", f"C=512\n{line}\nllama-server -m models/tiny.gguf -c $C", code=2)["error"]
    assert "line 2" in error["message"] and named in error["message"] and "--pid" in error["hint"]
    assert not profiles.own()


def test_a_router_is_pointed_to_its_preset(run, tmp_path):
    (model,) = run("a.sh", "llama-server --models-preset my.ini", code=2)["models"]
    assert model["commands"] == [f"onebit import {tmp_path}/my.ini"]


def test_a_systemd_unit_is_read_by_systemds_rules(run, tiny):
    unit = "[Service]\nExecStart=/bin/llama-server \\\n# -c 1 \\\n  -m tiny.gguf -a ${A} -ot .*=CPU\n"
    unit += f'Environment="A=b c"\nWorkingDirectory={tiny.parent}\n'
    run("llama.service", unit)
    moved = saved("b-c")
    assert (moved.model, moved.env, moved.args) == (str(tiny), {"A": "b c"}, ("-ot", ".*=CPU"))


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.yaml", "services: {}", "no `models`"),
        ("a.ini", "[a]\nmodel /x.gguf", "line 2"),
        ("a.sh", "echo hello", "no line that starts"),
        ("a.sh", "A=1\nllama-server -m 'a.gguf", "line 2"),
        ("a.sh", "A=aa\n" + "A=$A$A\n" * 40, "limit"),
        ("a.sh", "cat > a.service <<E\n[Service]\nExecStart=llama-server -m a.gguf\nE", "line 1"),
        ("a.sh", "#!/bin/zsh\nllama-server -m a.gguf", "not for bash"),
        ("a.service", "[Service]\nEnvironmentFile=/a\nExecStart=llama-server -m a.gguf", "line 2"),
        ("a.service", "[Service]\nExecStart=llama-server -m %i.gguf", "`%i`"),
        ("a.yaml", "models:\n" + "".join(f" m{at}: x\n" for at in range(501)), "limit"),
    ],
    ids=range(10),
)
def test_a_file_that_cannot_be_read_is_refused_with_the_reason(run, name, text, said):
    assert said in run(name, text, code=2)["error"]["message"]


def test_macros_that_double_or_circle_cost_only_their_own_model(run):
    doubling = "".join(f'  m{at + 1}: "${{m{at}}}${{m{at}}}"\n' for at in range(40))
    text = f'macros:\n  m0: xx\n  loop: "${{loop}}"\n{doubling}'
    text += 'models:\n  a: {cmd: "${m40}"}\n  b: {cmd: "${loop}"}\n'
    report = run("a.yaml", text + "  c: {cmd: llama-server -m models/tiny.gguf}")
    assert [each["result"] for each in report["models"]] == ["not moved", "not moved", "moved"]


_PIECES = [
    *"llama-server -m x.gguf -c --port --api-key docker run -p -v /:/ -e sh env \0 ../a".split(),
    *"A=1 A=( A+=( $A ${A:-b} ${A[@]} $( case in esac".split(),
    *"if then else fi exit cd export : <<E E > ;; ; ) ( { } && | \\ ' \" ` # [a] [*] = -fa -1 --mlock -hf a/b".split(),
    *["\n", "\n", "models:\n a:\n  cmd:", "\n  env:", "\n  filters:\n   setParams:", "\n  ttl:", "\nm ="],
]


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.sampled_from(_PIECES), max_size=12).map(" ".join),
    st.sampled_from(["", "llama-server -m x.gguf ", "docker run "]),
)
def test_any_text_is_read_or_refused_with_a_reason(tmp_path, text, start):
    texts = {"sh": start + text, "yaml": swap(start + text), "ini": f"[a]\nc = {text}"}
    for suffix, whole in (texts | {"service": f"[Service]\nExecStart={start}{text}"}).items():
        (path := tmp_path / f"a.{suffix}").write_text(whole)
        assert call("import", path, "--dry-run")[0] in (0, 2)


def test_a_scripts_harmful_exports_and_passwords_stay_out_of_the_profile(tmp_path, tiny, sysroot, home):
    machines.r9700_beside_igpu(sysroot)
    exports = (
        "GGML_CUDA_ENABLE_UNIFIED_MEMORY=1 HSA_OVERRIDE_GFX_VERSION=11.5.1 HTTPS_PROXY=http://u:pw@host A=1"
    )
    (script := tmp_path / "start.sh").write_text(
        f"#!/bin/sh\nexport {exports}\nllama-server -m {tiny} --alias m\n"
    )
    assert call("import", script)[0] == 0
    assert profiles.stack("m").settings.env == {"A": "1"}
