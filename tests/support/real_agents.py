"""Run the real coding agents, each started by `onebit agent`, on the pinned engine, and print a table.

    make agents [ARGS="--agent codex --setup gpt-oss"]

Each agent is asked what a file says. The model calls the agent's tool to read it, and gives its last answer only if
the file's text is in its prompt. Then a second conversation does the same, with settings for another provider in
the agent's home. Three more setups each take one agent through a trouble of its own.

The agents are third parties' programs, so they and their server run with only loopback, an empty environment, a new
home and a made-up key.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from onebit.plan.purposes import AGENT_NEEDS
from scripts import testbed
from tests.support import scripted_model
from tests.support.cli import ONEBIT
from tests.support.serving import serving
from tests.support.templated import EFFORT_GUARD

NPM_PACKAGES = {
    "claude": "@anthropic-ai/claude-code@2.1.358",
    "codex": "@openai/codex@0.177.3",
    "opencode": "opencode-ai@1.19.5",
    "pi": "@mariozechner/pi-coding-agent@0.73.1",
    "qwen": "@qwen-code/qwen-code@0.15.10",
}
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
    only: str | None = None
    """The one agent that it is for."""
    adaptation: str | None = None
    """One that the run must show."""


EFFORT, SCHEMA, OVERFLOW = "effort", "schema", "overflow"
SETUPS = {
    "Qwen3.5": Setup("Qwen3.5-4B"),
    "gpt-oss": Setup("openai-gpt-oss-120b"),
    "Qwen3-Coder": Setup("Qwen3-Coder"),
    "HRX": Setup("Qwen3.5-4B", ("-np", "4", "-c", "32768", "--", "-kvu")),
    EFFORT: Setup("Qwen3.5-4B", only="claude", adaptation="effort=xhigh"),
    SCHEMA: Setup("Qwen3.5-4B", only="codex", adaptation="schema-as-tool"),
    OVERFLOW: Setup("Qwen3.5-4B", ("-np", "1", "-c", "24576"), only="codex"),
}
UNCUT_OUTPUT = ("-c", "tool_output_token_limit=10000")
COMPACTED_CUE = "Another language model"
"""Codex begins its summary of a conversation so."""
ANSWER_SCHEMA = {"type": "object", "properties": {"said": {"type": "string"}}, "required": ["said"]}
ARGUMENTS = {
    "claude": lambda question: ["--print", question],
    "codex": lambda question: ["exec", "-c", "hide_agent_reasoning=true", question],
    "opencode": lambda question: ["run", question],
    "pi": lambda question: ["--print", question],
    "qwen": lambda question: [question],
    "aider": lambda question: [
        *("--yes-always", "--no-analytics", "--no-check-update", "--no-show-release-notes", "--no-gitignore"),
        f"--message={question} {AIDER_CUE}",
    ],
}


def install(folder, agents):
    missing = [name for name in agents if not (folder / "node_modules" / ".bin" / name).exists()]
    if packages := [NPM_PACKAGES[name] for name in missing if name in NPM_PACKAGES]:
        # A package's install script may start its program, which must not meet the user's own files.
        env = os.environ | {
            f"XDG_{each}_HOME": str(folder / "xdg") for each in ("CACHE", "CONFIG", "DATA", "STATE")
        }
        command = ["npm", "install", "--no-audit", "--save-exact", "--prefix", folder, *packages]
        subprocess.run(command, env=env, check=True)
    if "aider" in agents and not (folder / "aider" / "bin" / "aider").exists():
        subprocess.run([sys.executable, "-m", "venv", folder / "aider"], check=True)
        subprocess.run([folder / "aider" / "bin" / "pip", "install", "--quiet", AIDER], check=True)


def write_model(path, name, note):
    """Each agent's cue is a word from the definition of its own tool, so a request without tools gets no call."""
    template = SETUPS[name].template
    thought = ("Hm.\n", "</think>") if template.startswith("Qwen3.5") else ()
    harmony = "gpt-oss" in template

    def say(text):
        return ("<|channel|>", "final", "<|message|>", text) if harmony else (*thought, text)

    def call(tool, parameter, value):
        if harmony:
            header = ("<|channel|>", f"commentary to=functions.{tool} ", "<|constrain|>", "json")
            return (*header, "<|message|>", json.dumps({parameter: value}))
        return (*thought, "<tool_call>", scripted_model.xml_call(tool, parameter, value), "</tool_call>")

    replies = {
        "file_path": call("Read", "file_path", str(note)),
        "filePath": call("read", "filePath", str(note)),
        "oldText": call("read", "path", str(note)),
        "run_shell_command": call("read_file", "file_path", str(note)),
        "exec_command": call(
            "exec_command", "cmd", f"cat {note.name}" + (" digits.txt" if name == OVERFLOW else "")
        ),
        AIDER_CUE: say(
            f"Please add {note.name} to the chat."
        ),  # aider has no tools, and adds a file that is named.
        FILE_TEXT: call("final_answer", "answer", json.dumps({"said": LAST_ANSWER}))
        if name == SCHEMA
        else say(LAST_ANSWER),
    }
    if name == OVERFLOW:
        replies[COMPACTED_CUE] = say(LAST_ANSWER)
    markers = ("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>") if harmony else ()
    return scripted_model.write(
        path, template, say("Hello."), replies, markers, EFFORT_GUARD if name == EFFORT else ""
    )


def write_other_settings(home, url):
    """Settings as a user of another provider has them. They lead to a route that onebit refuses."""
    elsewhere = f"{url}/onebit/elsewhere"
    claude = {"ANTHROPIC_BASE_URL": elsewhere, "ANTHROPIC_AUTH_TOKEN": "other", "ANTHROPIC_MODEL": "other"}
    codex = f'[model_providers.other]\nname = "other"\nbase_url = "{elsewhere}"\n'
    pi = {"baseUrl": elsewhere, "api": "openai-completions", "apiKey": "other", "models": [{"id": "other"}]}
    # Both add their `$` key to a file that lacks it.
    opencode = {"$schema": "config.json", "model": "other/other", "small_model": "other/other"}
    qwen = {
        "$version": 4,
        "security": {"auth": {"selectedType": "anthropic", "baseUrl": elsewhere, "apiKey": "other"}},
        "model": {"name": "other"},
        "fastModel": "other",
        "modelProviders": {"openai": [{"id": "other", "baseUrl": elsewhere, "envKey": "OPENAI_API_KEY"}]},
    }
    files = {
        ".pi/agent/settings.json": json.dumps({"defaultProvider": "other", "defaultModel": "other"}),
        ".pi/agent/models.json": json.dumps({"providers": {"other": pi}}),
        ".qwen/settings.json": json.dumps(qwen),
        ".claude/settings.json": json.dumps({"model": "other", "env": claude}),
        ".codex/config.toml": f'model = "other"\nmodel_provider = "other"\n{codex}',
        ".config/opencode/opencode.json": json.dumps(opencode),
        ".aider.conf.yml": f"model: openai/other\nopenai-api-base: {elsewhere}\nopenai-api-key: other\n",
        ".env": f"OPENAI_API_BASE={elsewhere}\nOPENAI_API_KEY=other\n",
    }
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    return files


def converse(server, agent, arguments, project, env):
    """Gives the records of one conversation's requests, and what went wrong, if anything."""
    before = server.instance.get("/onebit/requests?limit=1")["requests"]
    command = [ONEBIT, "agent", agent, "--", *arguments]
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    try:
        done = subprocess.run(command, cwd=project, env=env, timeout=CONVERSATION_SECONDS, **options)
    except subprocess.TimeoutExpired:
        done = subprocess.CompletedProcess(command, -1, "", f"It took over {CONVERSATION_SECONDS} s.")
    found = server.instance.get(f"/onebit/requests?after={before[0]['number'] if before else 0}")["requests"]
    turns = [each for each in found if each["computed_tokens"]]
    failed = [each for each in found if each["outcome"] in ("failed", "rejected")]
    if UNCUT_OUTPUT[1] in arguments:
        if not failed:
            return turns, "The context did not overflow."
        failed = [each for each in failed if "exceeds the available context" not in each["cause"]]
    if failed:
        return turns, f"{failed[0]['route']}: {failed[0]['status']} {failed[0]['cause']}"
    if stray := next((each for each in turns if each["asked_model"] != each["model"]), None):
        return turns, f"It asked for the model {stray['asked_model']}."
    if done.returncode or LAST_ANSWER not in done.stdout:
        return turns, f"exit {done.returncode}: {(done.stdout + done.stderr)[-1500:]}"
    if "--output-schema" in arguments and done.stdout.strip() != json.dumps({"said": LAST_ANSWER}):
        return turns, f"Its answer is not the JSON that was asked for: {done.stdout}"
    return turns, None


def _prompt(turn):
    return turn["computed_tokens"] + (turn["reused_tokens"] or 0)


def _reuse(turn):
    return f"{(turn['reused_tokens'] or 0) / _prompt(turn):.0%} reused"


def try_agent(server, name, agent, project, home):
    """Gives the cells of its row, and what went wrong, if anything."""
    home.mkdir()
    # The key is left out: `onebit agent` must find it.
    env = {each: os.environ[each] for each in ("PATH", "ONEBIT_HOME", "PYTHONPATH")} | {"HOME": str(home)}
    commands = [ARGUMENTS[agent](question) for question in QUESTIONS]
    if name == SCHEMA:
        (home / "schema.json").write_text(json.dumps(ANSWER_SCHEMA))
        commands = [[*each, "--output-schema", str(home / "schema.json")] for each in commands]
    if name == OVERFLOW:
        # The first conversation lifts the limit that `onebit agent` sets. With it, the second must not overflow.
        commands[0] = [*UNCUT_OUTPUT, *commands[0]]
    conversations, files = [], {}
    for arguments in commands:
        turns, fault = converse(server, agent, arguments, project, env)
        if fault:
            return [], fault
        if changed := [name for name, text in files.items() if (home / name).read_text() != text]:
            return [], f"It changed {', '.join(changed)}."
        # An agent may also ask for a title, with a much shorter prompt.
        conversations.append([each for each in turns if _prompt(each) > max(map(_prompt, turns)) / 2])
        files = write_other_settings(home, server.url)
    first, second = conversations
    if _prompt(first[0]) > AGENT_NEEDS[agent].first_request:
        return [], f"Its first request has {_prompt(first[0]):,} tokens. Raise its figure in AGENT_NEEDS."
    adapted = sorted({each for turn in first + second for each in turn["adaptations"]})
    if (needed := SETUPS[name].adaptation) and needed not in adapted:
        return [], f"No request needed {needed}."
    return [f"{_prompt(first[0]):,} tokens", _reuse(first[-1]), _reuse(second[0]), ", ".join(adapted)], None


def run_isolated(engine, setups, agents):
    root = Path(os.environ["HOME"])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    (project := root / NOTE.parent).mkdir()
    (root / NOTE).write_text(f"{FILE_TEXT}\n")
    (project / "digits.txt").write_text("".join(f"{number}\n" for number in range(10**9, 10**9 + 4000)))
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
            for agent in (each for each in agents if SETUPS[name].only in (None, each)):
                cells, fault = try_agent(server, name, agent, project, root / f"home-{name}-{agent}")
                print(f"| {' | '.join([name, agent, *(cells or ['failed', '', '', ''])])} |", flush=True)
                if fault:
                    print(f"{agent}: {fault}", file=sys.stderr)
                    subprocess.run([ONEBIT, "requests", "-n", "6"], stdout=sys.stderr, check=False)
                everything_passed &= not fault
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
    install(folder, given.agent or ARGUMENTS)
    with tempfile.TemporaryDirectory(prefix="agents") as root:
        for name in given.setup or SETUPS:
            write_model(Path(root, f"{name}.gguf"), name, root / NOTE)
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
