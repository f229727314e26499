"""`onebit import`: what each format becomes, and what never happens on the way."""

import shlex
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onebit.config import profiles
from onebit.engines.llama.planning.flag_table import BUILT_IN
from onebit.errors import UsageError
from onebit.manage.importers import importing, llama_swap, router_preset, script, shell
from onebit.manage.importers.arguments import convert
from onebit.manage.importers.commands import llama_command
from onebit.manage.importers.entries import UnreadableError
from tests.support import headers, machines
from tests.support.planning import call, write_profile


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
    return {each["what"]: each["why"] for each in model["changes"]}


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
    assert not models(run("a.yaml", text))["a"]["changes"]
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
        ("screen -dmS llm llama-server -m models/tiny.gguf", ["screen"]),
        ("/usr/bin/time -v llama-server -m models/tiny.gguf", ["time"]),
        ("tmux new -d -s llm 'cd models; llama-server --model=tiny.gguf'", ["tmux"]),
        ("distrobox enter box -- sh -c 'llama-server -m models/tiny.gguf'", ["distrobox"]),
        ("eval 'llama-server -m' models/tiny.gguf", []),
        ("~/bin/llama serve -m models/tiny.gguf", []),
        ("bash -lc 'source rocm.sh && cd models && exec llama-server -m tiny.gguf'", ["rocm.sh"]),
    ],
)
def test_llama_server_is_found_however_it_is_started(run, tiny, line, listed):
    script_text = f"echo Starting llama-server -m x.gguf\n{line}"
    for name, text in (("a.sh", script_text), ("a.yaml", f"models:\n  tiny:\n    cmd: {line}")):
        (model,) = run(name, text, "--dry-run")["models"]
        assert (model["settings"]["model"], list(changed(model))) == (str(tiny), listed)


def test_a_container_is_served_with_its_sizes_and_the_memory_of_its_mounted_model(run, tiny):
    box = f"sudo podman run -m 9g -v {tiny.parent}:/m:ro -p 81:81 image -m /m/tiny.gguf --ctx-size=8192 -np 2"
    (model,) = run("a.yaml", f"models:\n  a:\n    cmd: {box}", code=2)["models"]
    assert model["commands"][1] == (
        f"onebit profile save a {tiny} --engine a --alias a --ctx-size 8192 --parallel 2"
    )
    assert run("a.sh", box, code=2)["models"][0]["detail"] == "It runs a container."


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("/bin/sd-server --listen-port ${PORT}", "for pictures"),
        ("ssh box llama-server -m x.gguf --port ${PORT}", "another machine"),
        ("sh -c 'cd /x && vllm serve x --api-key sk-secret --port ${PORT}'", "never copied"),
        ("vllm serve x --api-key sk-secret sk-other-secret --port ${PORT}", "never copied"),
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
    text = (
        f"X=$(touch {tmp_path}/ran)\nLD_LIBRARY_PATH=/fork ./llama-server -m models/tiny.gguf --fork-only 2"
    )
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
    assert (other.ctx_size, other.gpu_layers, other.args) == (512, None, ("--no-jinja", "--warmup"))
    assert saved("owner-repo-Q8_0").model == "owner/repo:Q8_0"
    assert "keys before the first section" in changed(report)


SCRIPT = """\
#!/bin/bash
HERE="$(cd "$(dirname "$0")" && pwd)"
: "${CTX:=1024}"
export GGML_VK_VISIBLE_DEVICES=0
ARGS=(
  --jinja  # it's needed
  --chat-template-kwargs '{"a": "b c"}'
)
cat <<EOF
Usage: it's llama-server -m x.gguf
EOF
[ -d "$HERE" ] || { echo "no llama-server -m here"; exit 1; }
case "${1:-}" in
  q|quick) MODEL="$HERE/models/tiny.gguf" ;;
  slow)
    cd models; MODEL=tiny.gguf
    ;;
  *) exit 1 ;;
esac
case "${1:-}" in quick) ARGS+=(--temp 0.6);; esac
if [[ -n "$BIG" ]]; then CTX=32768; fi
pkill llama-server -9 || true
exec toolbox run -c llama-server-box llama-server -m "$MODEL" -c $CTX \\
  "${ARGS[@]}" -t $(nproc) --host 0.0.0.0 --port ${PORT:-9001} "$@" > log 2>&1 &
"""


def test_each_branch_of_a_scripts_case_is_a_model(run, tiny):
    report = run("start.sh", SCRIPT)
    assert report["command"] == "onebit serve --profile quick --profile slow --port 9001"
    common = ("--jinja", "--chat-template-kwargs", '{"a": "b c"}')
    assert (saved("quick").args, saved("slow").args) == ((*common, "--temp", "0.6"), common)
    for name in ("quick", "slow"):
        assert (saved(name).model, saved(name).ctx_size) == (str(tiny), 1024)
        assert saved(name).env == {"GGML_VK_VISIBLE_DEVICES": "0"}
        assert set(changed(models(report)[name])) == {"$CTX", "toolbox", "-t"}
    assert "--host" in changed(report)


def test_the_models_of_a_numbered_menu_are_named_by_their_files(run):
    report = run("menu.sh", "case $n in 1) M=a.gguf;; 2) M=b.gguf;; esac\nllama-server -m $M", "--dry-run")
    assert list(models(report)) == ["a", "b"]


def test_a_systemd_unit_is_read_as_a_script(run, tiny):
    unit = "[Service]\nExecStart=/bin/llama-server \\\n  -m tiny.gguf -a mine\n"
    unit += f'Environment="A=b c"\nWorkingDirectory={tiny.parent}\n'
    run("llama.service", unit)
    assert (saved("mine").model, saved("mine").env) == (str(tiny), {"A": "b c"})


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.yaml", "services: {}", "no `models`"),
        ("a.ini", "[a]\nmodel /x.gguf", "line 2"),
        ("a.sh", "echo hello", "no model was found"),
        ("a.sh", "true\nllama-server -m 'a.gguf", "Line 2"),
        ("a.sh", "A=aa\n" + "A=$A$A\n" * 40, "limit"),
        ("a.sh", "if a; then\n" * 40, "limit"),
        ("a.sh", "".join(f"case $V{at} in a) A=1;; b) A=2;; esac\n" for at in range(9)), "too many ways"),
        ("a.yaml", "models:\n" + "".join(f" m{at}: x\n" for at in range(501)), "limit"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_read_is_refused_with_the_reason(run, name, text, said):
    assert said in run(name, text, code=2)["error"]["message"]


def test_macros_that_double_or_circle_cost_only_their_own_model(run):
    doubling = "".join(f'  m{at + 1}: "${{m{at}}}${{m{at}}}"\n' for at in range(40))
    text = f'macros:\n  m0: xx\n  loop: "${{loop}}"\n{doubling}'
    text += 'models:\n  a: {cmd: "${m40}"}\n  b: {cmd: "${loop}"}\n'
    report = run("a.yaml", text + "  c: {cmd: llama-server -m models/tiny.gguf}")
    assert [each["result"] for each in report["models"]] == ["not moved", "not moved", "moved"]


@given(st.lists(st.text("a é\n\t'\"\\$`#;(){}~=*<&", max_size=8), min_size=1, max_size=5))
def test_quoted_words_are_read_back_as_they_were(words):
    ((typed, _),) = shell.commands(shlex.join(["run", *words]))
    assert [word for each in typed[1:] for word in shell.Expander({}, "/").words(each)] == words


_PIECES = [
    *"llama-server -m x.gguf -c --port --api-key docker run -p sh env".split(),
    *"A=1 A=( A+=( $A ${A:-b} ${A[@]} $( case in esac".split(),
    *"if then else fi exit cd export : <<E E > ;; ; ) ( { } && | \\ ' \" ` # [a] [*] = -fa -1 --mlock -hf a/b".split(),
    *["\n", "\n", "models:\n a:\n  cmd:", "\n  env:", "\n  filters:\n   setParams:", "\n  ttl:", "\nm ="],
]


@given(
    st.lists(st.sampled_from(_PIECES), max_size=25).map(" ".join),
    st.sampled_from(["", "llama-server -m x.gguf "]),
)
def test_any_text_is_read_or_refused_with_a_reason(text, start):
    path = Path("/nowhere/file")
    for read in (
        lambda: script.read(start + text, path, {}),
        lambda: llama_swap.read(f"models:\n a:\n  cmd: {start}{text}", path, {}),
        lambda: router_preset.read(f"[a]\nc = {text}", path, BUILT_IN),
    ):
        with suppress(UsageError, UnreadableError):
            for entry in read().entries:
                convert(llama_command(entry, "a"), entry.folder, BUILT_IN)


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
