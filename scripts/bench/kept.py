"""What checking a kept file adds to its restore, on the engine alone."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from onebit.scheduler.kept_files import Seal
from scripts.bench.rig import Client, Rig, report, running
from tests.support import tiny_models

_ROUNDS = 11


def _timed(work: Callable[[], object], file: Path, from_disk: bool) -> float:
    if from_disk:
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _measure(rig: Rig, model: Path, tokens: int) -> None:
    file = rig.folder / "kept.slot"
    with running([rig.engine, "-m", model, "-np", 1, "-c", 8192, "--slot-save-path", rig.folder]) as engine:
        Client(engine.port).post("/completion", {"prompt": [1000] * tokens, "n_predict": 0})

        def copy(action: str = "restore") -> None:
            Client(engine.port).post(f"/slots/0?action={action}", {"filename": file.name})

        def check_and_restore() -> None:
            """As the scheduler's copier does it."""
            assert seal.is_untouched(file)
            with ThreadPoolExecutor() as pool, file.open("rb") as stream:
                is_intact = pool.submit(seal.is_intact, stream)
                copy()
                assert is_intact.result()

        copy("save")
        seal = Seal.of(file)
        for place, from_disk in (("the page cache", False), ("disk", True)):
            pairs = [
                [_timed(each, file, from_disk) for each in (copy, check_and_restore)] for _ in range(_ROUNDS)
            ]
            ratio = median(checked / alone for alone, checked in pairs)
            figure = f"{median(alone for alone, _ in pairs):.3f} s alone, {ratio:.2f}x with its check"
            report(f"restoring {file.stat().st_size >> 20} MiB from {place}", figure, ratio <= 1.25, "1.25x")


def run(rig: Rig) -> None:
    _measure(rig, rig.model, 2400)
    _measure(rig, tiny_models.model(layers=32, heads=8, kv_heads=8, head=128), 4096)
