"""Timing batches of streams. All clocks are the client's, so any two servers can be compared."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from statistics import fmean, harmonic_mean, median
from typing import Any

from onebit.engines.generation import Generation, Prompt
from onebit.verify.client import Client, ServerError, concurrently
from onebit.verify.workloads import TASKS, PromptWriter, loops

SAMPLINGS = ("greedy", "sampled", "mixed")
CACHE_STATES = ("cold", "cached")
_METRICS = ("prefill", "decode", "ttft", "aggregate")
_SAMPLED = {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "frequency_penalty": 0.4, "presence_penalty": 0.2}


@dataclass(frozen=True)
class Lane:
    concurrency: int = 1
    depth: int = 256
    tokens: int = 128
    sampling: str = "greedy"
    cache: str = "cold"
    workload: str = "prose"
    slots: tuple[int, ...] = ()
    """The slot of each stream. Empty leaves that to the server."""

    @property
    def label(self) -> str:
        where = f", in slots {', '.join(map(str, self.slots))}" if self.slots else ""
        return f"{self.concurrency} x {self.depth}, {self.sampling}, {self.cache}{where}"


def _span(answers: Sequence[Generation]) -> float:
    return max(answer.ended for answer in answers) - min(answer.started for answer in answers)


def _decode_speed(answers: Sequence[Generation]) -> float | None:
    speeds = [
        (count - 1) / (answer.ended - answer.first_token)
        for answer in answers
        if answer.first_token and (count := answer.completion_tokens or 0) > 1
    ]
    return median(speeds) if speeds else None


def _prefill_speed(answers: Sequence[Generation]) -> float | None:
    """Prompt tokens over the time to the last first token, leaving out streams that had to queue."""
    first_end = min(answer.ended for answer in answers)
    served = [answer for answer in answers if answer.first_token and answer.first_token <= first_end]
    if not served or not all(answer.prompt_tokens for answer in served):
        return None
    tokens = sum((answer.prompt_tokens or 0) - (answer.cached_tokens or 0) for answer in served)
    return tokens / (max(each.first_token or 0 for each in served) - min(each.started for each in served))


def _overall(speeds: Iterable[float | None]) -> float | None:
    """Gives the speed over several tasks of one size."""
    known = list(filter(None, speeds))
    return harmonic_mean(known) if known else None


@dataclass(frozen=True)
class Batch:
    """One measurement of a lane."""

    rounds: tuple[tuple[Generation, ...], ...]
    """For each task of the workload, one answer for each stream. Those of a round were asked for at once."""
    cached: bool = False

    @property
    def replies(self) -> list[Generation]:
        return [answer for answers in self.rounds for answer in answers]

    @property
    def seconds(self) -> float:
        return sum(map(_span, self.rounds))

    @property
    def aggregate(self) -> float:
        """Completion tokens over the wall time, prompt processing included."""
        return sum(reply.completion_tokens or 0 for reply in self.replies) / self.seconds

    @property
    def ttft(self) -> float | None:
        waits = [reply.first_token - reply.started for reply in self.replies if reply.first_token]
        return median(waits) if waits else None

    @property
    def decode(self) -> float | None:
        """What one stream sees, from its first token to its last."""
        return _overall(map(_decode_speed, self.rounds))

    @property
    def prefill(self) -> float | None:
        return None if self.cached else _overall(map(_prefill_speed, self.rounds))

    @property
    def looping(self) -> bool:
        return 2 * sum(loops(reply.text) for reply in self.replies) >= len(self.replies)

    def to_json(self) -> dict[str, Any]:
        start = min(reply.started for reply in self.replies)
        requests = [reply.to_json(start) for reply in self.replies]
        return {key: getattr(self, key) for key in (*_METRICS, "seconds", "looping")} | {"requests": requests}


def summary(values: Sequence[float | None]) -> dict[str, float] | None:
    """The spread is the range over the median."""
    known = [value for value in values if value]
    if not known:
        return None
    middle, least, most = median(known), min(known), max(known)
    return {"median": middle, "min": least, "max": most, "spread": (most - least) / middle}


@dataclass(frozen=True)
class LaneResult:
    lane: Lane
    batches: tuple[Batch, ...]
    acceptance: float | None = None
    drafted: bool | None = None
    """Whether any token was drafted. None if the server does not say."""

    @property
    def exact(self) -> bool:
        return all(reply.completion_tokens == self.lane.tokens for b in self.batches for reply in b.replies)

    def to_json(self) -> dict[str, Any]:
        return {
            **asdict(self.lane),
            **{metric: summary([getattr(batch, metric) for batch in self.batches]) for metric in _METRICS},
            "acceptance": self.acceptance,
            "drafted": self.drafted,
            "exact": self.exact,
            "samples": [batch.to_json() for batch in self.batches],
        }


@dataclass(frozen=True)
class Meter:
    """One seed gives the same prompts on any server, and never the same prompt twice on one."""

    client: Client
    seed: int

    @cached_property
    def _writer(self) -> PromptWriter:
        return PromptWriter(self.client)

    def _requests(self, lane: Lane, task: str, repeat: int | str) -> list[tuple[Prompt, dict[str, Any]]]:
        """Gives each stream its prompt and its sampling options."""
        rng = random.Random(f"{self.seed} {lane} {task} {repeat}")
        requests = []
        for index in range(lane.concurrency):
            prompt, seed = self._writer.prompt(task, rng, lane.depth), rng.randrange(2**31)
            sampled = lane.sampling == "sampled" or (lane.sampling == "mixed" and index % 2 == 1)
            options = {**_SAMPLED, "seed": seed} if sampled else {}
            requests.append((prompt, options | ({"id_slot": lane.slots[index]} if lane.slots else {})))
        return requests

    def _round(self, lane: Lane, task: str, repeat: int) -> tuple[Generation, ...]:
        requests, cached = self._requests(lane, task, repeat), lane.cache == "cached"
        if cached:  # One token only: an n-gram cache must not get to learn the answer.
            concurrently(lambda each: self.client.ask(each[0], 1, cache_prompt=True), requests)
        replies = concurrently(
            lambda each: self.client.stream(each[0], lane.tokens, cache_prompt=cached, **each[1]), requests
        )
        if not all(reply.completion_tokens for reply in replies):
            raise ServerError("The server does not say how many tokens it generated, or generated none.", 200)
        return tuple(replies)

    def batch(self, lane: Lane, repeat: int) -> Batch:
        rounds = tuple(self._round(lane, task, repeat) for task in TASKS[lane.workload])
        return Batch(rounds, cached=lane.cache == "cached")

    def result(self, lane: Lane, batches: tuple[Batch, ...], *, has_draft: bool) -> LaneResult:
        """Adds what was drafted. Where streams do not say, one more batch is sent, unstreamed and untimed."""
        replies = [reply for batch in batches for reply in batch.replies]
        if has_draft and not self.client.native and all(reply.acceptance is None for reply in replies):
            requests = self._requests(lane, TASKS[lane.workload][0], "unstreamed")
            replies = concurrently(lambda each: self.client.ask(each[0], lane.tokens, **each[1]), requests)
        rates = [reply.acceptance for reply in replies if reply.acceptance is not None]
        # llama-server leaves the counts out when it drafted nothing. From others, silence says nothing.
        known = self.client.native or bool(rates)
        drafted = any(reply.drafted or reply.acceptance for reply in replies) if known else None
        return LaneResult(lane, batches, fmean(rates) if rates else None, drafted)

    def warm_up(self, lanes: Sequence[Lane]) -> None:
        """Runs one short round at each concurrency, since shaders are compiled for each batch shape."""
        deepest = {
            (lane.concurrency, lane.slots): lane for lane in sorted(lanes, key=lambda lane: lane.depth)
        }
        for lane in deepest.values():
            short = replace(lane, depth=min(lane.depth, 1024), tokens=min(lane.tokens, 32), cache="cold")
            self._round(short, "essay", -1)
