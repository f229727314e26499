"""Spread a model over two workers in other network namespaces: the answers, the cost of each link, and a cut link."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from statistics import median

from onebit.server.worker import DEFAULT_PORT
from scripts import testbed
from scripts.bench.rig import onebit
from scripts.machines.debian import demand, step
from scripts.machines.network import Host, Link, is_alone, make_hosts, run_alone
from tests.support.serving import Serving, serving, until

WIRED = Link("Wired, 1 Gbit/s", 0.2, 1000)
LINKS = (Link("No delay"), WIRED, Link("Wi-Fi, 300 Mbit/s", 4, 300), Link("VPN, 100 Mbit/s", 20, 100))
QUESTIONS = ("What is the capital of France?", "Name a river there.")
PROMPT_TOKENS, ANSWER_TOKENS, REPEATS = 512, 32, 3
STALL_SECONDS = 5


@contextmanager
def connected(hosts: Sequence[Host], link: Link) -> Iterator[None]:
    with ExitStack() as stack:
        for host in hosts:
            stack.enter_context(host.connected(link))
        yield


@contextmanager
def workers_on(hosts: Sequence[Host], *options: object) -> Iterator[tuple[str, str]]:
    """Each has a new home, and so an empty tensor cache. Gives the option that names them."""
    with ExitStack() as stack:
        for host in hosts:
            home = stack.enter_context(tempfile.TemporaryDirectory())
            worker = onebit("worker", *options, "--host", host.address, "--allow-unauthenticated")
            command = host.command("env", f"ONEBIT_HOME={home}", *worker)
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
            stack.callback(process.terminate)
            assert process.stderr and "Worker for" in (said := process.stderr.readline()), said
        yield "--rpc", ",".join(f"{host.address}:{DEFAULT_PORT}" for host in hosts)


def round_trip_ms(host: Host) -> float:
    """A closed port's refusal takes one round trip."""
    seconds = []
    for _ in range(21):
        with socket.socket() as probe, suppress(ConnectionRefusedError):
            began = time.perf_counter()
            probe.connect((host.address, DEFAULT_PORT + 1))
        seconds.append(time.perf_counter() - began)
    return median(seconds) * 1000


def conversation(server: Serving) -> list[dict[str, str]]:
    """Its second turn builds on the cache of the first."""
    messages = []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        answer = server.chat(messages=messages, max_tokens=24).raise_for_status().json()
        messages.append(answer["choices"][0]["message"])
    return messages


def speeds(server: Serving) -> list[float]:
    """Tokens a second, of the prompt and of the answer."""
    body = {"prompt": list(range(1000, 1000 + PROMPT_TOKENS)), "n_predict": ANSWER_TOKENS}
    body |= {"ignore_eos": True, "temperature": 0, "cache_prompt": False}
    runs = [server.http.post("/completion", json=body).json()["timings"] for _ in range(REPEATS)]
    return [median(run[f"{part}_per_second"] for run in runs) for part in ("prompt", "predicted")]


def measure(name: str, round_trip: str, *options: object) -> list[dict[str, str]]:
    """Prints a row of the table, and gives the conversation."""
    began = time.perf_counter()
    with serving(*options) as server:
        load = time.perf_counter() - began
        said, (prompt, answer) = conversation(server), speeds(server)
    print(f"| {name} | {round_trip} | {load:.1f} | {prompt:.0f} | {answer:.1f} |", flush=True)
    return said


def check_a_cut_link(hosts: Sequence[Host], serve: Sequence[object], expected: object) -> None:
    """No frame passes, so neither end is told. The serving machine then loses power too."""
    with ExitStack() as link:
        link.enter_context(connected(hosts, WIRED))
        with serving(*serve) as server:
            link.close()
            failure = until(
                lambda: server.model()["last_failure"], 4 * STALL_SECONDS, "the loss to be noticed"
            )
            demand(failure["cause"] == "worker-lost", "an idle server notices the loss", failure)
            link.enter_context(connected(hosts, WIRED))
            server.wait_ready()
            demand(conversation(server) == expected, "it answers again when the link is back")
            link.close()
        for host in hosts:  # After a reboot, this kernel would know nothing of the old connections.
            subprocess.run(["ss", "--kill", "--tcp", "dst", host.address], capture_output=True, check=True)
        link.enter_context(connected(hosts, WIRED))
        with serving(*serve) as server:
            demand(conversation(server) == expected, "the workers serve a machine that went without a word")


def check(engine: str, model: str) -> None:
    hosts = make_hosts(2)
    on_cpu = ("--llama-server", engine, "--device", "cpu", "--threads", 1)
    serve = (model, *on_cpu, "-c", 2048, "-np", 1, "--spec", "none")
    step("The cost of each link. A relay of frames makes the delay, not `tc netem`")
    print("| Link | Round trip, ms | Load, s | Prompt, tok/s | Answer, tok/s |\n" + "|---" * 5 + "|")
    local, spread = measure("No workers", "", *serve), []
    for link in LINKS:
        with connected(hosts, link), workers_on(hosts, *on_cpu) as rpc:
            spread.append(measure(link.name, f"{round_trip_ms(hosts[0]):.1f}", *serve, *rpc))
    demand("Paris" in local[1]["content"], "the local answer is right", local)
    demand(all(each == local for each in spread), "every link gives the local answers", [local, *spread])
    step("A cut link")
    impatient = ("--stall-timeout", STALL_SECONDS)
    with workers_on(hosts, *on_cpu, *impatient) as rpc:
        check_a_cut_link(hosts, (*serve, *rpc, *impatient), local)


if __name__ == "__main__":
    if is_alone():
        check(*sys.argv[1:])
    else:
        sys.exit(run_alone(__spec__.name, testbed.pinned_engine(), testbed.chat_model()))
