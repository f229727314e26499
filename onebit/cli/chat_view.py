"""Showing an answer as it arrives: Markdown on a terminal, the bare text in a pipe."""

import os
import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, Segments
from rich.spinner import Spinner

from onebit.cli import output
from onebit.cli.chat_session import Listener

# With HTML on, Rich would drop `<div>` and the `<int>` of `vector<int>`.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])


def _clean(piece: str) -> str:
    return output.harmless(piece.replace("\r", ""))


def _lines(console: Console, text: str) -> list[list[Segment]]:
    drawn = Markdown("", hyperlinks=False, code_theme="ansi_dark")
    drawn.parsed = _PARSER.parse(text)
    lines = console.render_lines(drawn, console.options.update(height=None), pad=False, new_lines=True)
    filled = [number for number, line in enumerate(lines) if any(part.text.strip() for part in line)]
    return lines[filled[0] : filled[-1] + 1] if filled else []


def _split_finished(text: str) -> tuple[str, str]:
    """The blocks that no further text can change, and the rest."""
    lines = text.split("\n")
    # A line that is still arriving may yet turn out to belong to the block above it.
    starts = [each.map[0] for each in _PARSER.parse("\n".join(lines[:-1])) if each.level == 0 and each.map]
    cut = starts[-1] if len(starts) > 1 else 0
    return "\n".join(lines[:cut]), "\n".join(lines[cut:])


class _Page:
    """Finished blocks are printed once. Only the unfinished one is redrawn, and at most a screenful of it."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self.unfinished = ""
        self.reasoning = ""
        self.spinner = Spinner("dots", style="dim")

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if lines := _lines(console, self.unfinished)[-max(1, console.height - 2) :]:
            yield from (part for line in lines for part in line)
        elif self.reasoning:
            yield console.render_str(
                self.reasoning[-console.width * max(1, console.height // 2) :], style="dim"
            )
        else:
            yield self.spinner

    def add(self, piece: str, reasoning: bool) -> None:
        if reasoning:
            *whole, self.reasoning = (self.reasoning + _clean(piece)).split("\n")
            for line in whole:
                self.console.print(line, style="dim")
            return
        self._end_reasoning()
        self.unfinished += _clean(piece)
        if "\n" in piece:
            finished, self.unfinished = _split_finished(self.unfinished)
            if self._print(finished):
                self.console.print()

    def finish(self) -> None:
        self._end_reasoning()
        rest, self.unfinished = self.unfinished, ""
        self._print(rest)

    def _end_reasoning(self) -> None:
        if rest := self.reasoning:
            self.reasoning = ""
            self.console.print(rest + "\n", style="dim")

    def _print(self, text: str) -> bool:
        lines = _lines(self.console, text)
        self.console.print(Segments(part for line in lines for part in line), end="")
        return bool(lines)


def _in_foreground(console: Console) -> bool:
    try:
        return os.tcgetpgrp(console.file.fileno()) == os.getpgrp()
    except OSError:
        return False


@contextmanager
def _without_echo(console: Console) -> Iterator[None]:
    """An echoed key, ^C included, would move the cursor under the part that is being redrawn."""
    if not _in_foreground(console):
        yield
        return
    before = termios.tcgetattr(console.file)
    termios.tcsetattr(console.file, termios.TCSANOW, [*before[:3], before[3] & ~termios.ECHO, *before[4:]])
    try:
        yield
    finally:
        termios.tcsetattr(console.file, termios.TCSANOW, before)


@contextmanager
def markdown(console: Console) -> Iterator[Listener]:
    page = _Page(console)
    try:
        with _without_echo(console), Live(page, console=console, transient=True, refresh_per_second=12):
            yield page.add
    finally:
        page.finish()


@contextmanager
def plain() -> Iterator[Listener]:
    """Reasoning is left out, so that a script gets the answer alone."""
    last = "\n"

    def write(piece: str, reasoning: bool) -> None:
        nonlocal last
        if not reasoning and (text := _clean(piece)):
            last = text[-1]
            print(text, end="", flush=True)

    try:
        yield write
    finally:
        if last != "\n":
            sys.stdout.write("\n")
            sys.stdout.flush()
