"""Timing batches of streams. All clocks are the client's, so any two servers can be compared."""

import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean, median
from typing import Any

from onebit.checks.client import Client, Reply, ServerError, together
from onebit.checks.workloads import Writer, loops

SAMPLINGS = ("greedy", "sampled", "mixed")
CACHE_STATES = ("cold", "cached")
METRICS = ("prefill", "decode", "ttft", "aggregate")
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "frequency_penalty": 0.4, "presence_penalty": 0.2}


@dataclass(frozen=True)
class Lane:
    concurrency: int = 1
    depth: int = 256
    tokens: int = 128
    sampling: str = "greedy"
    cache: str = "cold"
    workload: str = "prose"

    @property
    def label(self) -> str:
        return f"{self.concurrency} x {self.depth}, {self.sampling}, {self.cache}"


@dataclass(frozen=True)
class Batch:
    """One request for each stream, all sent at once."""

    replies: tuple[Reply, ...]
    cached: bool = False

    @property
    def seconds(self) -> float:
        return max(reply.ended for reply in self.replies) - min(reply.started for reply in self.replies)

    @property
    def aggregate(self) -> float:
        """Completion tokens over the batch's wall time, prompt processing included."""
        return sum(reply.completion_tokens or 0 for reply in self.replies) / self.seconds

    @property
    def ttft(self) -> float | None:
        waits = [reply.first_token - reply.started for reply in self.replies if reply.first_token]
        return median(waits) if waits else None

    @property
    def decode(self) -> float | None:
        """What one stream sees, from its first token to its last."""
        speeds = [
            (count - 1) / (reply.ended - reply.first_token)
            for reply in self.replies
            if reply.first_token and (count := reply.completion_tokens or 0) > 1
        ]
        return median(speeds) if speeds else None

    @property
    def prefill(self) -> float | None:
        """Prompt tokens over the time to the last first token, less those of streams that had to queue."""
        free = min(reply.ended for reply in self.replies)
        served = [reply for reply in self.replies if reply.first_token and reply.first_token <= free]
        if self.cached or not served or not all(reply.prompt_tokens for reply in served):
            return None
        tokens = sum((reply.prompt_tokens or 0) - (reply.cached_tokens or 0) for reply in served)
        return tokens / (max(r.first_token or 0 for r in served) - min(r.started for r in served))

    @property
    def looping(self) -> bool:
        return 2 * sum(loops(reply.text) for reply in self.replies) >= len(self.replies)

    def to_json(self) -> dict[str, Any]:
        start = min(reply.started for reply in self.replies)
        counts = ("prompt_tokens", "cached_tokens", "completion_tokens", "drafted", "accepted", "acceptance")
        requests = [
            {key: getattr(reply, key) for key in counts}
            | {
                f"{key}_seconds": None if (time := getattr(reply, key)) is None else round(time - start, 6)
                for key in ("started", "first_token", "ended")
            }
            for reply in self.replies
        ]
        return {key: getattr(self, key) for key in (*METRICS, "seconds", "looping")} | {"requests": requests}


@dataclass(frozen=True)
class Meter:
    """One seed gives the same prompts on any server, and never the same prompt twice on one."""

    client: Client
    seed: int
    _rates: dict[str, float] = field(default_factory=dict)

    def batch(self, lane: Lane, repeat: int) -> Batch:
        rng = random.Random(f"{self.seed} {lane} {repeat}")
        writer, cached = Writer(self.client, self._rates), lane.cache == "cached"
        prompts = [writer.prompt(lane.workload, rng, lane.depth) for _ in range(lane.concurrency)]
        seeds = [rng.randrange(2**31) for _ in prompts]
        if cached:  # One token only: an n-gram cache must not get to learn the answer.
            together(lambda prompt: self.client.ask(prompt, 1, cache_prompt=True), prompts)

        def stream(index: int) -> Reply:
            sampled = lane.sampling == "sampled" or (lane.sampling == "mixed" and index % 2 == 1)
            options = SAMPLED | {"seed": seeds[index]} if sampled else {}
            return self.client.stream(prompts[index], lane.tokens, cache_prompt=cached, **options)

        replies = together(stream, range(lane.concurrency))
        if not all(reply.completion_tokens for reply in replies):
            raise ServerError("The server does not say how many tokens it generated, or generated none.", 200)
        return Batch(tuple(replies), cached)

    def warm_up(self, lanes: Sequence[Lane]) -> None:
        """One batch at each concurrency, since shaders are compiled for each batch shape."""
        deepest = {lane.concurrency: lane for lane in sorted(lanes, key=lambda lane: lane.depth)}
        for lane in deepest.values():
            self.batch(
                replace(lane, depth=min(lane.depth, 1024), tokens=min(lane.tokens, 32), cache="cold"), -1
            )


def summary(values: Sequence[float | None]) -> dict[str, float] | None:
    """The spread is the range over the median."""
    known = [value for value in values if value]
    if not known:
        return None
    middle, least, most = median(known), min(known), max(known)
    return {"median": middle, "min": least, "max": most, "spread": (most - least) / middle}


def lane_json(lane: Lane, batches: Sequence[Batch]) -> dict[str, Any]:
    replies = [reply for batch in batches for reply in batch.replies]
    rates = [reply.acceptance for reply in replies if reply.acceptance is not None]
    return {
        **asdict(lane),
        **{metric: summary([getattr(batch, metric) for batch in batches]) for metric in METRICS},
        "acceptance": fmean(rates) if rates else None,
        "exact": all(reply.completion_tokens == lane.tokens for reply in replies),
        "samples": [batch.to_json() for batch in batches],
    }
