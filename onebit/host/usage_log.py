"""Requests and tokens for each key, model and day. Each day has a file, which all of a user's servers add to."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from onebit.config import folders
from onebit.config.files import PRIVATE, locked, read_record, validate_record, write_record
from onebit.errors import UsageError
from onebit.wire import Json

FIGURES = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")


def day_of(seconds: float | None = None) -> str:
    """In the server's time zone, as 2026-12-31. By default, today."""
    return time.strftime("%Y-%m-%d", time.localtime(seconds))


class Account(NamedTuple):
    day: str
    key_id: str
    model: str


class Ledger(defaultdict[Account, Counter[str]]):
    def __init__(self) -> None:
        super().__init__(Counter)

    def add(self, entries: Iterable[tuple[Account, Counter[str]]]) -> None:
        for account, figures in entries:
            self[account].update(figures)

    def rows_by_key(self, since: str = "") -> dict[str, list[Json]]:
        """By key id, the latest day first."""
        rows: dict[str, list[Json]] = defaultdict(list)
        for account in sorted((each for each in self if each.day >= since), reverse=True):
            figures = {name: self[account][name] for name in FIGURES}
            rows[account.key_id].append({"day": account.day, "model": account.model} | figures)
        return rows


@dataclass(frozen=True)
class _Day:
    usage: dict[str, dict[str, dict[str, int]]]
    """By key id, model and figure."""


def _folder() -> Path:
    return folders.state_dir() / "usage"


def _read_day(path: Path) -> Iterator[tuple[Account, Counter[str]]]:
    with suppress(FileNotFoundError):
        for key_id, models in validate_record(_Day, read_record(path), path).usage.items():
            for model, figures in models.items():
                yield Account(path.stem, key_id, model), Counter(figures)


def read_usage() -> Ledger:
    """A day that cannot be read is left out, and left as it is."""
    ledger = Ledger()
    for path in _folder().glob("????-??-??.json"):
        with suppress(OSError, UsageError):
            ledger.add(_read_day(path))
    return ledger


def add_to_files(unsaved: Ledger) -> None:
    """Takes out of `unsaved` what has been written, the latest day first. Raises OSError and OnebitError."""
    for day in sorted({account.day for account in unsaved}, reverse=True):
        path, ledger = _folder() / f"{day}.json", Ledger()
        new = [account for account in unsaved if account.day == day]
        with locked(_folder() / "lock"):
            ledger.add([*_read_day(path), *((account, unsaved[account]) for account in new)])
            stored = _Day({})
            for (_, key_id, model), figures in ledger.items():
                stored.usage.setdefault(key_id, {})[model] = dict(figures)
            write_record(path, asdict(stored), PRIVATE)
        for account in new:
            del unsaved[account]
