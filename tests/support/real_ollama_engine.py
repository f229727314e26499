"""`make check-other-engine`: a real Ollama as an engine of the kind `openai`, where only loopback can be reached."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
import psutil

from scripts import testbed
from tests.support.cli import onebit
from tests.support.serving import chat_body, events, free_port, serving, until

COMMAND = (
    "OLLAMA_HOST={host}:{port} OLLAMA_CONTEXT_LENGTH={ctx} OLLAMA_NUM_PARALLEL={slots} "
    "OLLAMA_KEEP_ALIVE=-1 ollama serve"
)
SETUP = ("smol:latest", "--engine", "ollama", "--parallel", "2", "--ctx-per-slot", "2048")
STORY = "Write a very long story about a lighthouse."


def give_ollama_the_model(model):
    modelfile = Path.home() / "Modelfile"
    # Ollama's own penalty of 1.1 keeps so small a model from repeating verify's markers.
    modelfile.write_text(f"FROM {model}\nPARAMETER num_thread 1\nPARAMETER repeat_penalty 1.0\n")
    env = os.environ | {"OLLAMA_HOST": f"127.0.0.1:{free_port()}"}
    quiet = {"env": env, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["ollama", "serve"], **quiet) as server:
        try:
            until(lambda: subprocess.run(["ollama", "list"], **quiet).returncode == 0)
            subprocess.run(["ollama", "create", "smol", "-f", modelfile], check=True, timeout=300, **quiet)
        finally:
            server.terminate()


def check_answers(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    asked = chat_body("What is the capital of France?", model="any")
    whole = client.chat.completions.create(**asked)
    streamed = "".join(
        each.choices[0].delta.content or "" for each in client.chat.completions.create(**asked, stream=True)
    )
    assert "Paris" in streamed and whole.choices[0].message.content == streamed, (whole, streamed)
    assert whole.usage.completion_tokens and whole.model == "smol:latest", whole
    message = server.http.post("/v1/messages", json=asked)
    assert "Paris" in message.json()["content"][0]["text"], message.text
    assert (
        server.http.post("/v1/rerank", json={"query": "a"}).json()["error"]["type"] == "not_supported_error"
    )


def check_faults(server):
    def signal_in_mid_answer(choose, number):
        with server.stream(STORY, max_tokens=1000) as stream:
            lines = stream.iter_lines()
            next(lines)
            choose(psutil.Process(server.model()["engine_pid"])).send_signal(number)
            cause = events("\n".join(lines))[-1]["error"]["cause"]
        assert server.chat().status_code == 200
        return cause

    time.sleep(20)
    with server.stream(STORY, max_tokens=1000) as stream:
        next(stream.iter_lines())
    assert server.chat().status_code == 200 and server.model()["restarts"] == {}
    assert signal_in_mid_answer(lambda engine: engine, signal.SIGKILL) == "killed"
    assert signal_in_mid_answer(lambda engine: engine.children()[0], signal.SIGSTOP) in ("frozen", "stalled")


def run_isolated(model):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    give_ollama_the_model(model)
    print(onebit("engine", "add", "ollama", "--kind", "openai", "--command", COMMAND).stdout, end="")
    print(onebit("plan", *SETUP).stdout)
    with serving(*SETUP, "--stall-timeout", "15") as server:
        check_answers(server)
        check_faults(server)
        print(server.output())
    print(onebit("verify", *SETUP, timeout=1800).stdout)
    running = [each for each in psutil.process_iter() if each.name() == "ollama"]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in running), running
    print("Ollama was served, idled, survived a hang-up, a kill and a freeze, and passed verify.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ollama", type=Path, help="An ollama binary. Default: conda-forge's.")
    parser.add_argument("--isolated-with", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.isolated_with:
        return run_isolated(given.isolated_with)
    ollama = given.ollama or testbed.ollama()
    with tempfile.TemporaryDirectory(prefix="ollama") as root:
        env = {
            "HOME": root,
            "XDG_RUNTIME_DIR": root,
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "PATH": f"{ollama.absolute().parent}:{os.environ['PATH']}:/usr/sbin",
        }
        isolate = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
        again = [sys.executable, "-m", __spec__.name, f"--isolated-with={testbed.chat_model()}"]
        return subprocess.run([*isolate, *again], env=env, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
