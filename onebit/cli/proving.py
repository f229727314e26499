"""Options and output that verify, bench, tune and qualify share."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import typer

from onebit.cli import output
from onebit.config import kinds
from onebit.errors import UsageError

UrlOption = Annotated[
    str | None, typer.Option("--url", metavar="URL", help="Use a server that is running, and start none.")
]
KeyFileOption = Annotated[
    str | None,
    typer.Option("--api-key-file", metavar="PATH", help="The key for --url. Or set ONEBIT_API_KEY."),
]
TokensOption = Annotated[
    str, typer.Option("--tokens", metavar="N", help="Tokens that each stream generates.")
]
WorkloadOption = Annotated[
    str,
    typer.Option(
        "--workload", metavar="KIND", help="prose, or code-edit: answers that mostly copy their prompt."
    ),
]
STREAMS = kinds.count(1, 256)
DEPTH = kinds.count(32, 1 << 22)
TOKENS = kinds.count(2, 1 << 20)
WORKLOAD = kinds.choice("prose", "code-edit")
CACHE_STATE = kinds.choice("cold", "cached")
SAMPLING = kinds.choice("greedy", "sampled", "mixed")


def read(option: str, kind: kinds.Kind, typed: kinds.Raw) -> Any:
    try:
        return kind.read(typed, "")
    except ValueError as error:
        shown = ",".join(typed) if isinstance(typed, list) else str(typed)
        raise UsageError(f"{option} cannot be {shown[:60]!r}.", f"Give {error}.") from None


def read_list(option: str, kind: kinds.Kind, typed: list[str] | None) -> tuple[Any, ...]:
    """Separated by commas, or by repeating the option."""
    found: tuple[Any, ...] = read(option, kinds.several(kind), typed or [])
    if typed and not found:
        raise UsageError(f"{option} is empty.", "Give one value, or several with commas between.")
    return found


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
