"""Run the manual's recipe for replicas, as it stands there: four agents, two keys, and the real Claude Code."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import psutil

from onebit.bench.agents import run_agents
from onebit.bench.token_counts import engine_counter
from onebit.config import keys
from onebit.engines.generation import Generation
from onebit.host import instances
from onebit.verify.agent_script import AgentShape
from onebit.verify.client import Client, concurrently, connect
from onebit.wire import Json
from scripts import testbed
from scripts.bench.rig import onebit
from scripts.machines.debian import CHECKOUT, demand, step
from scripts.machines.network import is_alone, run_alone
from tests.support import real_agents, scripted_model, tiny_models
from tests.support.serving import chat_body, until

ROUTER, ROUTER_METRICS = "http://127.0.0.1:30000", "http://127.0.0.1:29000/metrics"
PORTS, MODEL = (8001, 8002), "coder"
RUNS, SESSIONS = 5, 4
LEAST_SHARE, MOST_RATIO = 1 / 3, 1.3
NOTE, NOTE_TEXT, LAST_ANSWER = Path("note.txt"), "PINEAPPLE-4711", "The note names a fruit."
_MANUAL = (CHECKOUT / "docs" / "several-machines.md").read_text().partition("\n## Replicas")[2]
RECIPE = re.findall(r"```sh\n(.*?)```", _MANUAL, re.DOTALL)[0]
ROUTER_PACKAGE = re.findall(r"smg==[\d.]+\d", _MANUAL)[0]


@dataclass(frozen=True)
class Routed(Client):
    """Chats go through the router. It has no tokenizer, so prompts are sized and counted at a replica."""

    router: Client = field(kw_only=True)

    def chat(self, messages: Sequence[Json], tokens: int, **options: Any) -> Generation:
        return self.router.chat(messages, tokens, **options)


def install(folder: Path) -> tuple[Path, ...]:
    """Gives the folders of the router's program and of Claude Code's."""
    router, agents = folder / ROUTER_PACKAGE.replace("==", "-"), folder / "agents"
    if not (router / "bin" / "smg").exists():
        subprocess.run([sys.executable, "-m", "venv", router], check=True)
        subprocess.run([router / "bin" / "pip", "install", "--quiet", ROUTER_PACKAGE], check=True)
    real_agents.install(agents, ["claude"])
    return router / "bin", agents / "node_modules" / ".bin"


def _routes_to_both() -> bool:
    with suppress(httpx.HTTPError):
        return bool(httpx.get(f"{ROUTER}/readiness").json().get("healthy_workers") == len(PORTS))
    return False


@contextmanager
def recipe_running(engine: str, model: str) -> Iterator[None]:
    """The recipe names two profiles, where a user says which card each takes. Here both are on the CPU."""
    settings = {"model": model, "alias": MODEL, "llama_server": engine, "device": "cpu", "threads": 1}
    settings |= {"parallel": 4, "ctx_per_slot": 49152, "self_check": False}
    Path("profiles").mkdir(exist_ok=True)
    for name in ("card0", "card1"):
        Path("profiles", f"{name}.yaml").write_text(json.dumps(settings))
    log = Path("recipe.log")
    with log.open("w") as output:
        shell = subprocess.Popen(["sh", "-ec", RECIPE], stdout=output, stderr=output, start_new_session=True)
    try:
        until(_routes_to_both, 120, log.read_text)
        yield
    finally:
        started = psutil.Process(shell.pid).children()
        os.killpg(shell.pid, signal.SIGTERM)
        psutil.wait_procs(started, 30)


def turns() -> list[list[Json]]:
    """For each replica, the records of the requests that it answered."""
    records = (instances.find(port).get("/onebit/requests")["requests"] for port in PORTS)
    return [[each for each in rows if each["computed_tokens"]] for rows in records]


def check_agents() -> None:
    step("Four agents at once")
    admin = keys.add("check", True, ())
    replicas = [Client(connect(f"127.0.0.1:{port}", admin), MODEL) for port in PORTS]
    client = Routed(replicas[0].http, MODEL, router=Client(connect(ROUTER, os.environ["ANN"]), MODEL))

    def counts() -> list[int]:
        return [sum(engine_counter(each) or 0 for each in replicas), *map(len, turns())]

    shares, ratios = [], []
    for seed in range(RUNS):
        before, run = counts(), run_agents(client, AgentShape(order="at-once"), seed)
        computed, *requests = (now - then for now, then in zip(counts(), before, strict=True))
        assert run.least and sum(requests) == len(run.replies), (run.least, requests)
        shares.append(min(requests) / sum(requests))
        ratios.append(computed / run.least)
        print(f"requests {requests}, tokens computed {computed}, least possible {run.least}", flush=True)
    print(f"| Worst of {RUNS} runs | Measured |\n|---|---|")
    print(f"| Smaller share of requests | {min(shares):.0%} |")
    print(f"| Tokens computed over the least | {max(ratios):.2f} |")
    demand(min(shares) >= LEAST_SHARE, "each replica gets a third of the requests")
    demand(max(ratios) < MOST_RATIO, f"the tokens computed stay under {MOST_RATIO} of the least")


def check_keys() -> None:
    step("Keys and listeners")

    def ask(key: str) -> httpx.Response:
        body = chat_body("What does the plan say? " * 100, model=MODEL)
        return connect(ROUTER, key).post("/v1/chat/completions", json=body, timeout=60)

    answers = [ask(os.environ[name]).raise_for_status().json() for name in ("ANN", "ANN", "BOB")]
    cached = [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in answers]
    demand(cached[1] > 100 and cached[2] == 0, "a key gets its own cached tokens, and not another's", cached)
    demand(ask("made-up").status_code == 401, "a wrong key is refused")
    listeners = [each.laddr for each in psutil.net_connections() if not each.raddr]
    demand({each.ip for each in listeners} == {"127.0.0.1"}, "every listener is on loopback", listeners)


def check_claude_code() -> None:
    """The model calls the tool that reads the note, and gives its last answer only if the note is in its prompt."""
    step(f"{SESSIONS} sessions of Claude Code at once")
    NOTE.write_text(NOTE_TEXT)
    launch = json.loads(subprocess.check_output(onebit("agent", "claude", "--port", PORTS[0], "--json")))
    env = launch["env"] | {"ANTHROPIC_BASE_URL": ROUTER, "ANTHROPIC_AUTH_TOKEN": os.environ["ANN"]}

    def converse(session: int) -> str:
        command = [*launch["argv"], "--print", f"{session}. What does the note say?"]
        with tempfile.TemporaryDirectory() as home:
            own = env | {"PATH": os.environ["PATH"], "HOME": home}
            return subprocess.run(command, env=own, stdout=subprocess.PIPE, text=True, timeout=300).stdout

    answers = concurrently(converse, range(SESSIONS))
    demand(all(LAST_ANSWER in each for each in answers), "each calls a tool, and uses its result", answers)
    streams = [sum(each["route"] == "/v1/messages" and each["stream"] for each in rows) for rows in turns()]
    demand(sum(streams) == 2 * SESSIONS and all(streams), f"both replicas stream their turns: {streams}")
    followed = f'smg_manual_policy_branch_total{{branch="occupied_hit"}} {SESSIONS}'
    demand(followed in httpx.get(ROUTER_METRICS).text, "each second turn follows its session's first")


def write_reader(path: Path) -> Path:
    call = scripted_model.xml_call("Read", "file_path", NOTE.name)
    replies = {"file_path": ("<tool_call>", call, "</tool_call>"), NOTE_TEXT: (LAST_ANSWER,)}
    return scripted_model.write(path, "Qwen3-Coder", ("Hello.",), replies)


def check(engine: str, tiny: str, reader: str) -> None:
    os.environ |= {name.upper(): keys.add(name, False, ()) for name in ("ann", "bob", "router")}
    with recipe_running(engine, tiny):
        check_agents()
        check_keys()
    with recipe_running(engine, reader):
        check_claude_code()


if __name__ == "__main__":
    if is_alone():
        check(*sys.argv[1:])
    else:
        programs, engine = install(folder := testbed.FOLDER / "replicas"), testbed.pinned_engine()
        models = tiny_models.model("plain"), write_reader(folder / "reader.gguf")
        sys.exit(run_alone(__spec__.name, engine, *models, programs=programs))
