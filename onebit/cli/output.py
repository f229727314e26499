"""Printing. Markup is off everywhere, so users' text stays text."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from rich.console import Console

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON alone on stdout.")]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_STYLES = {
    "pass": "green",
    "ok": "green",
    "ready": "green",
    "warn": "yellow",
    "fail": "bold red",
    "skip": "dim",
}


def harmless(text: object) -> str:
    """Text from a file or a model, less the control characters that would drive a terminal."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", str(text))


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    piped = not (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=200 if piped else None)


def say(text: str = "") -> None:
    """A result, on stdout. Never wrapped, so commands and paths can be copied."""
    print(harmless(text), flush=True)


def note(text: str, style: str | None = None) -> None:
    """Progress or advice, on stderr."""
    if style and sys.stderr.isatty():
        console(stderr=True).print(harmless(text), style=style, soft_wrap=True)
    else:
        print(harmless(text), file=sys.stderr, flush=True)


def warn(message: str, hint: str = "") -> None:
    note(f"warning: {message} {hint}".rstrip(), "yellow")


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str), flush=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A cell that holds just `pass`, `warn`, `fail` or the like is coloured."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        drawn.add_column(heading, overflow="fold")
    for row in rows:
        cells = ["" if cell is None else harmless(cell) for cell in row]
        drawn.add_row(*(Text(cell, style=_STYLES.get(cell, "")) for cell in cells))
    console().print(drawn)


def yes_or_no(answer: bool | None) -> str:
    return {True: "yes", False: "no", None: ""}[answer]


def is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def confirm(question: str, yes: bool = False, default: bool = True) -> bool:
    """Ask on a terminal. Without one the answer is no, unless --yes was given."""
    return yes or (is_interactive() and typer.confirm(question, default=default, err=True))
