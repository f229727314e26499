"""What every benchmark records about its run, and the files that it writes."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from onebit import __version__
from onebit.bench.provenance import describe_setup, new_report_folder
from onebit.bench.report import Report, Sheet, agents_sheet, lanes_sheet
from onebit.bench.report_formats import html, markdown
from onebit.config.files import FORMAT, write_atomic
from onebit.config.values import is_loopback
from onebit.errors import UsageError
from onebit.verify.contention import LoadWatch, listener
from onebit.verify.target import Target

_FILES = {"json": "bench.json", "html": "bench.html", "markdown": "bench.md"}


def watch_for(target: Target) -> LoadWatch:
    """Makes the watch for a server that onebit did not start."""
    address = target.client.http.base_url
    if not is_loopback(address.host):
        return LoadWatch(remote=True)
    watch = LoadWatch()
    watch.expect(listener(address.port or 80))
    return watch


def new_record(
    target: Target, watch: LoadWatch, *, seed: int, repeats: int, notes: Sequence[str], ours: bool
) -> dict[str, Any]:
    unseen = ["The server is on another machine, whose load cannot be seen."] if watch.remote else []
    return {
        "format": FORMAT,
        "version": __version__,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "seed": seed,
        "repeats": repeats,
        **watch.to_json(),
        "notes": [*notes, *unseen],
        "setup": describe_setup(target, ours),
    }


def sheet_of(report: Report) -> Sheet:
    return agents_sheet(report) if "shapes" in report else lanes_sheet(report)


def prepare_folder(folder: Path) -> None:
    """Checks before the run that the report can be written, so that no measurement is lost."""
    if taken := next((folder / name for name in _FILES.values() if (folder / name).exists()), None):
        raise UsageError(f"{taken} exists.", "Give --output another folder.")
    probe = folder / ".onebit-write-test"
    try:
        write_atomic(probe, "")
        probe.unlink()
    except OSError as error:
        raise UsageError(
            f"Cannot write to {folder}: {error.strerror}.", "Give --output another folder."
        ) from None


def save(record: Mapping[str, Any], folder: Path | None) -> dict[str, str]:
    folder = (folder or new_report_folder("bench")).absolute()
    sheet = sheet_of(record)
    texts = {
        "json": json.dumps(record, indent=2) + "\n",
        "html": html(record, sheet),
        "markdown": markdown(record, sheet),
    }
    for kind, text in texts.items():
        write_atomic(folder / _FILES[kind], text.encode(errors="replace"))
    return {kind: str(folder / name) for kind, name in _FILES.items()}
