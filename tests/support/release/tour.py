"""A program written against the release. It uses the commands and routes, and notes what they give.

It knows onebit only as a command and over HTTP, so it runs on any checkout that PYTHONPATH names.
"""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support import faulty, headers, machines, projects, tiny_models
from tests.support.hub import serving_hub
from tests.support.release.shapes import shape
from tests.support.serving import chat_body, serving

ONEBIT = (sys.executable, "-P", "-m", "onebit")
_SMALL = ("--device", "cpu", "--threads", 1, "-np", 2, "--ctx-per-slot", 256)
_QUESTION = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}

SWAP_FILE = """\
models:
  swapped:
    cmd: llama-server --port ${PORT} -m MODEL -c 512 -np 1 --top-kk 4
    ttl: 60
    filters:
      setParamsByID:
        "swapped:cold": {temperature: 0, "top_k?": 5, chat_template_kwargs: {enable_thinking: false}}
"""


def run(*words):
    argv = [*ONEBIT, *map(str, words)]
    return subprocess.run(argv, input="", capture_output=True, text=True, timeout=300, cwd=Path.home())


@contextmanager
def new_machine(folder, monkeypatch):
    """A user with an empty home in the usual XDG layout, 64 GiB, no GPU and a hub."""
    for name in os.environ:
        if name.startswith(("ONEBIT_", "LLAMA_", "GGML_", "HF_", "XDG_")) and name != "XDG_RUNTIME_DIR":
            monkeypatch.delenv(name)
    (folder / "user").mkdir(exist_ok=True)
    monkeypatch.setenv("HOME", str(folder / "user"))
    projects.isolate(folder, monkeypatch)
    machines.set_memory(folder / "sysroot", 64)
    with serving_hub(monkeypatch) as hub:
        hub.repos["maker/Small-GGUF"] = {"Small-Q4_K_M.gguf": tiny_models.model().read_bytes()}
        yield folder / "user"


class Tour:
    def __init__(self, home, engine):
        self.home, self.engine, self.model = home, engine, tiny_models.model()
        self.steps = {}

    def note(self, step, **facts):
        assert step not in self.steps
        self.steps[step] = facts

    def command(self, step, *more, names=None):
        """A step is named by its words before any colon. `names` is a list whose items' names count too."""
        words = [*step.partition(":")[0].split(), *more]
        done = run(*words)
        facts = {"exit": done.returncode}
        if "--json" in words:
            assert done.stdout, f"{step}: {done.stderr}"
            document = json.loads(done.stdout)
            facts["keys"] = shape(document)
            if names:
                facts["names"] = [each["name"] for each in document.get(names, ())]
        self.note(step, **facts)

    def route(self, http, step, body=None, keys=True, **options):
        """The keys of what the engine itself answers are the engine's affair."""
        method, path = step.partition(":")[0].split()
        answer = http.request(method, path, json=body, **options)
        facts = {"status": answer.status_code, "type": answer.headers.get("Content-Type", "").split(";")[0]}
        self.note(step, **facts, **({"keys": shape(answer.json())} if keys else {}))

    def set_up(self):
        source = projects.project(self.home / "fork")
        self.command("version")
        self.command("engine add main --json", "--binary", self.engine, "--family", "upstream")
        self.command("build --dry-run --json", "--device", "cpu", "--source", source)
        self.command("build --json", "--device", "cpu", "--source", source, "--name", "fork")
        self.command("engine use fork --json")
        self.command("engine rollback --json")
        self.command("engine list --json")
        self.command("engine path --json")
        self.command("engine remove fork --json")
        self.command("engine add other --json", "--kind", "openai", "--command", "env {model} {port}")
        self.command("plan --json: another kind of engine", self.model, "--engine", "other")
        self.command("pull maker/Small-GGUF --list --json")
        self.command("plan maker/Small-GGUF --json")
        self.command("pull maker/Small-GGUF --json")
        self.command("models --json")
        self.command("disk --json")
        self.command("disk prune --dry-run --json")
        self.command("models remove --yes --json", "maker/Small-GGUF:Q4_K_M")
        self.command("config schema")
        self.command("config set max_queue 64")
        self.command("config get --json")
        self.command("config unset max_queue")
        self.command("config path")
        self.command("profile save coder", self.model, *_SMALL, "--alias", "tiny", "--description", "Small.")
        self.command("profile list --json")
        self.command("profile show coder --json")
        self.command("plan --profile coder --json")
        self.command("plan --all --json")
        for installer in ("service", "launcher"):
            for action in ("print", "install", "uninstall"):
                self.command(f"{installer} {action} coder --json")
        self.command("profile remove coder")
        (self.home / "swap.yaml").write_text(SWAP_FILE.replace("MODEL", str(self.model)))
        self.command("import --json", self.home / "swap.yaml")
        # Its exit code is a verdict on the machine.
        self.note("doctor --json", keys=shape(json.loads(run("doctor", "--json").stdout)))

    def fail(self):
        run("engine", "add", "main", "--binary", self.engine)
        huge = headers.model(self.home / "huge.gguf", gib=900)
        self.command("plna: no such command")
        self.command("plan --json: no such model", "missing.gguf")
        self.command("plan --json: a bad value", self.model, "--parallel", "many")
        self.command("plan --json: it can never fit", huge, "--device", "cpu")
        self.command("status --json: nothing runs")
        broken = faulty.program(self.home / "broken", dies="error while loading shared libraries")
        self.command("serve: the engine cannot start", self.model, *_SMALL, "--llama-server", broken, "-p", 0)
        with socket.create_server(("127.0.0.1", 0)) as taken:
            self.command("serve: the port is taken", self.model, *_SMALL, "--port", taken.getsockname()[1])
        with faulty.running("error") as toy:
            self.command("verify --json: a check fails", "--url", toy.url)

    def serve(self):
        (self.home / "keys").write_text(
            "admin: k3y\n"
        )  # The changelog's step. To the release, it is all key.
        setup = (self.model, *_SMALL, "--llama-server", self.engine, "--alias", "tiny")
        with serving(*setup, "--api-key-file", self.home / "keys", command=ONEBIT) as server:
            http = server.http
            self.route(http, "GET /health")
            self.route(http, "GET /v1/health")
            self.route(http, "GET /onebit/", keys=False)
            self.route(http, "GET /v1/models: no key")
            self.route(http, "POST /v1/messages: no key", _QUESTION)
            http.headers["Authorization"] = "Bearer admin: k3y"
            self._ask(http)
            self._ask_as_ollama(http)
            self.route(http, "GET /onebit/requests")
            for path in ("/v1/models", "/models", "/v1/models/tiny", "/onebit/status", "/onebit/log?lines=5"):
                self.route(http, f"GET {path}")
            families = text_string_to_metric_families(http.get("/metrics").text)
            series = {f"{s.name} {f.type} {','.join(sorted(s.labels))}" for f in families for s in f.samples}
            self.note("GET /metrics", names=sorted(series))
            self.command("status --json")
            self.command("chat Hello --max-tokens 4 --json")
            self.command("requests --json")
            for agent in ("claude", "codex", "opencode", "aider"):
                self.command(f"agent {agent} --json")
            self.command("unload --json")
            self.command("load --json")
            self.command("logs --lines 5")
            self.command("reload --json")
            self.route(http, "POST /onebit/reload", {})
            self.route(http, "POST /onebit/pause", {"pid": os.getpid()})
            self.route(http, "GET /health: paused")
            self.route(http, "POST /onebit/resume", {})
            for action in ("restart", "unload", "load"):
                self.route(http, f"POST /onebit/{action}", {"model": "tiny"})
            self.command("stop")
            self.note("serve: stopped", exit=server.process.wait(60))

    def _ask(self, http):
        for prefix in ("/v1", ""):
            self.route(http, f"POST {prefix}/chat/completions", _QUESTION, keys=False)
            self.route(http, f"POST {prefix}/responses", {"input": "Hi", "max_output_tokens": 4}, keys=False)
            self.route(http, f"POST {prefix}/completions", {"prompt": "Hi", "max_tokens": 4}, keys=False)
        self.route(http, "POST /v1/chat/completions: streamed", _QUESTION | {"stream": True}, keys=False)
        self.route(http, "POST /v1/messages", _QUESTION, keys=False)
        self.route(http, "POST /v1/messages/count_tokens", _QUESTION, keys=False)
        self.route(http, "POST /completion", {"prompt": "Hi", "n_predict": 4}, keys=False)
        self.route(http, "POST /tokenize", {"content": "Hi"}, keys=False)
        self.route(http, "POST /apply-template", _QUESTION, keys=False)
        self.route(http, "GET /props", keys=False)
        self.route(http, "GET /slots", keys=False)
        self.route(http, "POST /v1/chat/completions: not JSON", content=b"{")
        self.route(http, "POST /v1/chat/completions: too long", chat_body("word " * 1000))
        self.route(http, "GET /v1/models/other")
        self.route(http, "GET /onebit/status: a foreign page", headers={"Origin": "http://example.com"})

    def _ask_as_ollama(self, http):
        short = {"model": "tiny", "stream": False, "options": {"num_predict": 4}}
        self.route(http, "POST /api/chat", short | {"messages": _QUESTION["messages"]})
        self.route(http, "POST /api/generate", short | {"prompt": "Hi"})
        self.route(http, "POST /api/embed: a chat model", short | {"input": "Hi"})
        self.route(http, "POST /api/show", {"model": "tiny"}, keys=False)
        for path in ("version", "tags", "ps"):
            self.route(http, f"GET /api/{path}")

    def prove(self):
        run("engine", "add", "main", "--binary", self.engine)
        setup, short = (self.model, *_SMALL), ("--depth", 32, "--tokens", 4)
        # Random weights cannot repeat a marker, so the model is the toy's.
        toy = faulty.program(self.home / "toy")
        self.command("verify --json", *setup, "--llama-server", toy, names="checks")
        lane = ("--lanes", "greedy", "--prompts", "cold", "--concurrency", 1, "--repeats", 1)
        self.command("bench --json", *setup, *short, *lane, "--spec", "ngram")
        agents = ("--workload", "agents", "--shapes", "in-turn", "--agents", 2, "--turns", 2, "--unit", 16)
        self.command("bench --json: agents", *setup, "--ctx-per-slot", 1024, *agents)
        self.command("tune --json", *setup, *short, "--budget", "1ms")
        # The smallest model computes a prompt as fast as it is copied, so the clock would decide what is parked.
        wider = tiny_models.model(width=256, ffn=1024)
        self.command("qualify main --json", wider, *_SMALL, *short, "--repeats", 2)

    def find_a_winner(self):
        """This one hangs on the clock. So it is only recorded, and tune's tests compare on given speeds."""
        toy = faulty.program(self.home / "toy", step=0.03)
        setup = (self.model, "--llama-server", toy, "--device", "cpu", "-np", 1, "--ctx-per-slot", 256)
        work = ("--depth", 32, "--tokens", 24, "--concurrency", 4, "--search", "slots")
        self.command("tune --save tuned --json", *setup, *work)


PARTS = ("set_up", "fail", "serve", "prove")
