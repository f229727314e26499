"""Tokens a second: through onebit against the bare engine with the same flags."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from scripts.bench.rig import Client, Front, Rig, onebit, planned_argv, report, running


def tokens_per_second(front: Front, streams: int, tokens: int, seed: int) -> float:
    def one(at: int) -> None:
        body = {
            "messages": [{"role": "user", "content": f"{seed} {at}: tell a story."}],
            "max_tokens": tokens,
            "id_slot": at,  # The engine's speed depends on which slots are busy, so both sides use the same.
        }
        fixed = {"stream": True, "ignore_eos": True, "temperature": 0, "cache_prompt": False}
        assert b'"predicted_n":%d' % tokens in Client(front.port).post("/v1/chat/completions", body | fixed)

    began = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(one, range(streams)))
    return streams * tokens / (time.perf_counter() - began)


def compare(base: Front, other: Front, streams: int, tokens: int, pairs: int) -> tuple[str, float]:
    """The two take turns to go first. The first pair warms up."""
    samples = []
    for at in range(pairs + 1):
        order = (base, other) if at % 2 else (other, base)
        speeds = {front: tokens_per_second(front, streams, tokens, at) for front in order}
        samples.append((speeds[base], speeds[other]))
    ratios = sorted(ours / theirs for theirs, ours in samples[1:])
    theirs, ours = (median(each) for each in zip(*samples[1:], strict=True))
    spread = f"{ratios[len(ratios) // 4]:.3f}-{ratios[-1 - len(ratios) // 4]:.3f}"
    return (
        f"{ours:.1f} against {theirs:.1f} tok/s, median ratio {median(ratios):.3f} (quartiles {spread})",
        median(ratios),
    )


def with_same_flags(options: list[object], counts: tuple[int, ...], tokens: int, pairs: int) -> None:
    with running(planned_argv(options)) as bare, running(onebit("serve", *options)) as front:
        for streams in counts:
            text, ratio = compare(bare, front, streams, tokens, pairs)
            report(f"{streams} streams", text, ratio >= 0.98, "0.98")


def against_bare(rig: Rig) -> None:
    """On all cores, which the engine must then share with onebit; and with one left free."""
    options = [rig.model, "--llama-server", rig.engine, "--device", "cpu", "-np", 4, "-c", 4096]
    cores = len(os.sched_getaffinity(0))
    for threads in sorted({cores, max(cores - 1, 1)}):
        print(f"With {threads} of {cores} cores for the engine:")
        with_same_flags([*options, "--threads", threads], (1, 4), 64, 11)


if __name__ == "__main__":
    # For a GPU: python -m scripts.bench.throughput MODEL [SERVE OPTIONS]
    with_same_flags([*sys.argv[1:], "-np", 16, "--ctx-per-slot", 1024], (1, 4, 16), 128, 7)
