"""Options and output that verify, bench, tune and qualify share."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import typer

from onebit.cli import output
from onebit.config import types
from onebit.errors import UsageError

UrlOption = Annotated[
    str | None, typer.Option("--url", metavar="URL", help="Use a server that is running, and start none.")
]
KeyFileOption = Annotated[
    str | None,
    typer.Option("--api-key-file", metavar="PATH", help="The key for --url. Or set ONEBIT_API_KEY."),
]
TokensOption = Annotated[
    str | None,
    typer.Option(
        "--tokens", metavar="N", help="Tokens in each answer. Default: 128; agents, 8; shared, 200."
    ),
]
WorkloadOption = Annotated[
    str,
    typer.Option(
        "--workload",
        metavar="KIND",
        help="prose; code-edit: answers that mostly copy their prompt; "
        "agents: conversations that share a system prompt and grow; "
        "or, for bench, shared: three agents with real answers and tools, beside a person who chats.",
    ),
]
AGENTS_PANEL = "For --workload agents and shared"


def _agent_option(help_text: str) -> Any:
    return typer.Option(metavar="N", help=help_text, rich_help_panel=AGENTS_PANEL)


AgentsOption = Annotated[
    str | None, _agent_option("Agents that share the system prompt. Default: 4; shared, 3.")
]
UnitOption = Annotated[
    str | None,
    _agent_option("Tokens that a turn adds; the system prompt has 12 times that. Default: 200, if it fits."),
]
TurnsOption = Annotated[str | None, _agent_option("Turns of each agent. Default: 5.")]
HelpersOption = Annotated[
    str | None,
    _agent_option("Short conversations between an agent's turns. Default: 0; for among-helpers, 4."),
]
TitlesOption = Annotated[
    bool | None,
    typer.Option(
        "--titles/--no-titles",
        help="Ask for a title after each agent's first turn. Default: only for among-helpers.",
        rich_help_panel=AGENTS_PANEL,
        show_default=False,
    ),
]
STREAMS = types.count(1, 256)
DEPTH = types.count(32, 1 << 22)
OF_AGENTS = ("agents", "shared")
_WORKLOAD = types.choice("prose", "code-edit", *OF_AGENTS)
SHAPE = types.choice("in-turn", "at-once", "among-helpers")
CACHE_STATE = types.choice("cold", "cached")
SAMPLING = types.choice("greedy", "sampled", "mixed")
_COUNTS = {
    "concurrency": STREAMS,
    "depth": DEPTH,
    "tokens": types.count(2, 1 << 20),
    "repeats": types.count(1, 1000),
    "agents": STREAMS,
    "unit": types.count(16, 1 << 16),
    "turns": types.count(1, 200),
    "helpers": types.count(0, 16),
}


def read(option: str, kind: types.ValueType, typed: types.Raw) -> Any:
    try:
        return kind.read(typed, "")
    except ValueError as error:
        shown = ",".join(typed) if isinstance(typed, list) else str(typed)
        raise UsageError(f"{option} cannot be {shown[:60]!r}.", f"Give {error}.") from None


def read_list(option: str, kind: types.ValueType, typed: list[str] | None) -> tuple[Any, ...]:
    """Separated by commas, or by repeating the option."""
    found: tuple[Any, ...] = read(option, types.several(kind), typed or [])
    if typed and not found:
        raise UsageError(f"{option} is empty.", "Give one value, or several with commas between.")
    return found


def read_given(**typed: str | None) -> dict[str, Any]:
    """Reads the counts that were typed, and leaves out the others, which then keep their defaults."""
    return {name: read(f"--{name}", _COUNTS[name], text) for name, text in typed.items() if text is not None}


def read_workload(typed: str, for_streams: Mapping[str, object], for_agents: Mapping[str, object]) -> str:
    """Reads --workload, and refuses any option that belongs to another workload."""
    workload: str = read("--workload", _WORKLOAD, typed)
    others, fix = for_agents, "Add --workload agents."
    if workload in OF_AGENTS:
        others, fix = for_streams, "Leave it out. --agents, --unit and --turns set the size of this work."
    if workload == "shared":
        others = {**others, "shapes": for_agents.get("shapes")}
    for name, value in others.items():
        if value is not None:
            raise UsageError(f"--{name} does not apply to the {workload} workload.", fix)
    return workload


def refuse_stray_key(url: str | None, key_file: str | None) -> None:
    if key_file and url is None:
        raise UsageError("--api-key-file is for --url.", "A server that is started for a check needs no key.")


def progress(text: str) -> None:
    output.note(text, "dim")


def show_checks(checks: Iterable[Mapping[str, Any]]) -> None:
    output.table(
        ["Check", "Result", "Detail"],
        [
            [each["name"], each["result"], "\n".join(filter(None, (each["detail"], each["hint"])))]
            for each in checks
        ],
    )


def show_contamination(record: Mapping[str, Any]) -> None:
    for finding in record["contamination"]:
        output.warn(f"The run is contaminated. {finding}", "Repeat it on an idle machine.")
