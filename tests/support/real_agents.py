"""Run the real coding agents, each started by `onebit agent`, on the pinned engine, and print a table.

    make agents [ARGS="--agent codex --setup gpt-oss"]

Each agent is asked what a file says. The model calls the agent's tool to read it, and gives its last answer only if
the file's text is in its prompt. Then a second conversation does the same, with settings for another provider in
the agent's home. The agents are third parties' programs, so they and their server run with only loopback, an empty
environment, a new home and a made-up key.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from scripts import testbed
from tests.support import scripted_model
from tests.support.cli import ONEBIT
from tests.support.serving import serving

NPM_PACKAGES = ("@anthropic-ai/claude-code@2.1.358", "@openai/codex@0.177.3", "opencode-ai@1.19.5")
AIDER = "aider-chat==0.86.2"
FILE_TEXT, LAST_ANSWER = "PINEAPPLE-4711", "The note names a fruit."
QUESTIONS = ("What does the note say?", "Tell me about the note, please.")
NOTE = Path("project/note.txt")
AIDER_CUE = "(a question for aider)"
CONVERSATION_SECONDS = 300


@dataclass(frozen=True)
class Setup:
    template: str
    flags: tuple[str, ...] = ("-np", "2", "-c", "131072")


SETUPS = {
    "Qwen3.5": Setup("Qwen3.5-4B"),
    "gpt-oss": Setup("openai-gpt-oss-120b"),
    "Qwen3-Coder": Setup("Qwen3-Coder"),
    "HRX": Setup("Qwen3.5-4B", ("-np", "4", "-c", "32768", "--", "-kvu")),
}
ARGUMENTS = {
    "claude": lambda question: ["--print", question],
    "codex": lambda question: ["exec", "-c", "hide_agent_reasoning=true", question],
    "opencode": lambda question: ["run", question],
    "aider": lambda question: [
        *("--yes-always", "--no-analytics", "--no-check-update", "--no-show-release-notes", "--no-gitignore"),
        f"--message={question} {AIDER_CUE}",
    ],
}


def install(folder):
    if not (folder / "node_modules" / ".bin" / "opencode").exists():
        subprocess.run(["npm", "install", "--no-audit", "--prefix", folder, *NPM_PACKAGES], check=True)
    if not (folder / "aider" / "bin" / "aider").exists():
        subprocess.run([sys.executable, "-m", "venv", folder / "aider"], check=True)
        subprocess.run([folder / "aider" / "bin" / "pip", "install", "--quiet", AIDER], check=True)


def write_model(path, template, note):
    """Each agent's cue is a word from the definition of its own tool, so a request without tools gets no call."""
    thought = ("Hm.\n", "</think>") if template.startswith("Qwen3.5") else ()
    harmony = "gpt-oss" in template

    def say(text):
        return ("<|channel|>", "final", "<|message|>", text) if harmony else (*thought, text)

    def call(tool, name, value):
        if harmony:
            header = ("<|channel|>", f"commentary to=functions.{tool} ", "<|constrain|>", "json")
            return (*header, "<|message|>", json.dumps({name: value}))
        function = f"\n<function={tool}>\n<parameter={name}>\n{value}\n</parameter>\n</function>\n"
        return (*thought, "<tool_call>", function, "</tool_call>")

    replies = {
        "file_path": call("Read", "file_path", str(note)),
        "filePath": call("read", "filePath", str(note)),
        "exec_command": call("exec_command", "cmd", f"cat {note.name}"),
        AIDER_CUE: say(
            f"Please add {note.name} to the chat."
        ),  # aider has no tools, and adds a file that is named.
        FILE_TEXT: say(LAST_ANSWER),
    }
    markers = ("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>") if harmony else ()
    return scripted_model.write(path, template, say("Hello."), replies, markers)


def write_other_settings(home, url):
    """Settings as a user of another provider has them. They lead to a route that onebit refuses."""
    elsewhere = f"{url}/onebit/elsewhere"
    claude = {"ANTHROPIC_BASE_URL": elsewhere, "ANTHROPIC_AUTH_TOKEN": "other", "ANTHROPIC_MODEL": "other"}
    codex = f'[model_providers.other]\nname = "other"\nbase_url = "{elsewhere}"\n'
    files = {
        ".claude/settings.json": json.dumps({"model": "other", "env": claude}),
        ".codex/config.toml": f'model = "other"\nmodel_provider = "other"\n{codex}',
        ".config/opencode/opencode.json": json.dumps({"model": "other/other", "small_model": "other/other"}),
        ".aider.conf.yml": f"model: openai/other\nopenai-api-base: {elsewhere}\nopenai-api-key: other\n",
        ".env": f"OPENAI_API_BASE={elsewhere}\nOPENAI_API_KEY=other\n",
    }
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)


def converse(server, agent, question, project, env):
    """Gives the records of one conversation's requests, and what went wrong, if anything."""
    before = server.instance.get("/onebit/requests?limit=1")["requests"]
    command = [ONEBIT, "agent", agent, "--", *ARGUMENTS[agent](question)]
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    try:
        done = subprocess.run(command, cwd=project, env=env, timeout=CONVERSATION_SECONDS, **options)
    except subprocess.TimeoutExpired:
        done = subprocess.CompletedProcess(command, -1, "", f"It took over {CONVERSATION_SECONDS} s.")
    found = server.instance.get(f"/onebit/requests?after={before[0]['number'] if before else 0}")["requests"]
    turns = [each for each in found if each["computed_tokens"]]
    if failed := next((each for each in found if each["outcome"] in ("failed", "rejected")), None):
        return turns, f"{failed['route']}: {failed['status']} {failed['cause']}"
    if stray := next((each for each in turns if each["asked_model"] != each["model"]), None):
        return turns, f"It asked for the model {stray['asked_model']}."
    if done.returncode or LAST_ANSWER not in done.stdout:
        return turns, f"exit {done.returncode}: {(done.stdout + done.stderr)[-1500:]}"
    return turns, None


def _prompt(turn):
    return turn["computed_tokens"] + (turn["reused_tokens"] or 0)


def _reuse(turn):
    return f"{(turn['reused_tokens'] or 0) / _prompt(turn):.0%} reused"


def try_agent(server, agent, project, home):
    """Gives the cells of its row, and whether it passed."""
    home.mkdir()
    # The key is left out: `onebit agent` must find it.
    env = {name: os.environ[name] for name in ("PATH", "ONEBIT_HOME", "PYTHONPATH")} | {"HOME": str(home)}
    conversations = []
    for question in QUESTIONS:
        turns, fault = converse(server, agent, question, project, env)
        if fault:
            print(f"{agent}: {fault}", file=sys.stderr)
            return ["failed", "", "", ""], False
        # An agent may also ask for a title, with a much shorter prompt.
        conversations.append([each for each in turns if _prompt(each) > max(map(_prompt, turns)) / 2])
        write_other_settings(home, server.url)
    first, second = conversations
    adapted = sorted({name for turn in first + second for name in turn["adaptations"]})
    return [f"{_prompt(first[0]):,} tokens", _reuse(first[-1]), _reuse(second[0]), ", ".join(adapted)], True


def run_isolated(engine, setups, agents):
    root = Path(os.environ["HOME"])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    (project := root / NOTE.parent).mkdir()
    (root / NOTE).write_text(f"{FILE_TEXT}\n")
    for git in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm Note"):
        subprocess.run(["git", *git.split()], cwd=project, check=True)
    print(
        "| Setup | Agent | First turn | A tool's result | A second conversation | Adapted |\n"
        + "|---" * 6
        + "|"
    )
    everything_passed = True
    for name in setups:
        model = root / f"{name}.gguf"
        options = ("--llama-server", engine, "--device", "cpu", "--threads", "1", "--no-self-check")
        with serving(model, *options, *SETUPS[name].flags, env={"ONEBIT_API_KEY": "made-up"}) as server:
            for agent in agents:
                cells, passed = try_agent(server, agent, project, root / f"home-{name}-{agent}")
                print(f"| {' | '.join([name, agent, *cells])} |", flush=True)
                if not passed:
                    subprocess.run([ONEBIT, "requests", "-n", "6"], stdout=sys.stderr, check=False)
                everything_passed &= passed
    return 0 if everything_passed else 1


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--agent", action="append", choices=ARGUMENTS)
    parser.add_argument("--setup", action="append", choices=SETUPS)
    parser.add_argument(
        "--agents-in", type=Path, default=testbed.FOLDER / "agents", help="Where to install them."
    )
    parser.add_argument("--isolated-with", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if engine := given.isolated_with:
        return run_isolated(engine, given.setup or SETUPS, given.agent or ARGUMENTS)

    folder, engine = given.agents_in.absolute(), testbed.pinned_engine()
    install(folder)
    with tempfile.TemporaryDirectory(prefix="agents") as root:
        for name in given.setup or SETUPS:
            write_model(Path(root, f"{name}.gguf"), SETUPS[name].template, root / NOTE)
        env = {
            "HOME": root,
            "ONEBIT_HOME": f"{root}/server",
            "XDG_RUNTIME_DIR": root,
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "PATH": f"{folder}/node_modules/.bin:{folder}/aider/bin:{os.environ['PATH']}:/usr/sbin",
        }
        # Its own process ids too, so that nothing which an agent leaves running outlives the run.
        isolate = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
        again = [sys.executable, "-m", __spec__.name, *sys.argv[1:], f"--isolated-with={engine}"]
        return subprocess.run([*isolate, *again], env=env, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
