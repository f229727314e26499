"""/metrics: onebit's own figures, and each resident engine's, labelled by model."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from onebit.engines.usage import Usage
from onebit.host.usage_log import FIGURES, Ledger, day_of
from onebit.runtime.fleet import Fleet
from onebit.runtime.supervisor import ModelState

DEPTHS = {"0-1k": 1024, "1k-4k": 4096, "4k-16k": 16384, "16k+": float("inf")}
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_HELD = {
    "resident_bytes": "RAM that the engine holds.",
    "gpu_bytes": "GPU memory that the engine holds, where the kernel says.",
    "planned_host_bytes": "RAM in the engine's plan.",
    "planned_gpu_bytes": "GPU memory in the engine's plan.",
}
_SPEEDS = (1, 2.5, 5, 10, 15, 20, 30, 50, 75, 100, 150, 250, 500)


def depth_of(prompt_tokens: int) -> str:
    return next(name for name, limit in DEPTHS.items() if prompt_tokens < limit)


def _label(name: str) -> str:
    """A model that is named after its file may hold bytes that are not UTF-8."""
    return name.encode(errors="backslashreplace").decode()


@dataclass(frozen=True)
class _Snapshot:
    models: Sequence[Mapping[str, Any]]

    def collect(self) -> Iterator[Any]:
        gauges = {
            "onebit_ready": ("Whether the model's engine is ready.", "ready"),
            "onebit_queued_requests": ("Requests that wait for the engine.", "queued"),
            "onebit_busy_slots": ("Slots in use.", "busy"),
            "onebit_slots": ("Slots in the plan.", "slots"),
        }
        for name, (text, key) in gauges.items():
            family = GaugeMetricFamily(name, text, labels=["model"])
            for model in self.models:
                family.add_metric(
                    [_label(model["name"])],
                    model["state"] == ModelState.READY if key == "ready" else model[key],
                )
            yield family
        for key, text in _HELD.items():
            family = GaugeMetricFamily(f"onebit_engine_{key}", text, labels=["model"])
            for model in self.models:
                if model["held"][key] is not None:
                    family.add_metric([_label(model["name"])], model["held"][key])
            yield family
        restarts = CounterMetricFamily(
            "onebit_restarts", "Restarts after a failure.", labels=["model", "cause"]
        )
        for model in self.models:
            for cause, count in model["restarts"].items():
                restarts.add_metric([_label(model["name"]), cause], count)
        yield restarts


@dataclass(frozen=True)
class KeyUsage:
    """Of the keys that there are now."""

    ledger: Ledger
    names: Mapping[str, str]

    def collect(self) -> Iterator[Any]:
        today = day_of()
        for figure in FIGURES:
            text, labels = f"A key's {figure.replace('_', ' ')}", ["key", "model"]
            in_all = CounterMetricFamily(f"onebit_key_{figure}", f"{text}, over all restarts.", labels=labels)
            of_today = GaugeMetricFamily(f"onebit_key_{figure}_today", f"{text} today.", labels=labels)
            totals: dict[tuple[str, str], int] = defaultdict(int)
            for (day, key_id, model), figures in self.ledger.items():
                if key_id in self.names:
                    totals[values := (self.names[key_id], _label(model))] += figures[figure]
                    if day == today:
                        of_today.add_metric(values, figures[figure])
            for values, total in totals.items():
                in_all.add_metric(values, total)
            yield from (in_all, of_today)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"onebit_{name}", text, ["model", *labels], registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"onebit_{name}", text, ["model"], buckets=buckets, registry=registry)

        self._requests = counter(
            "requests", "Requests for a slot: ok, failed, abandoned or rejected.", "outcome"
        )
        self._tokens = {
            "prompt_tokens": counter("prompt_tokens", "Prompt tokens, cached ones included."),
            "cached_tokens": counter("cached_tokens", "Prompt tokens that the cache supplied."),
            "completion_tokens": counter("completion_tokens", "Generated tokens."),
        }
        self._spreads = {
            "ttft_seconds": histogram(
                "time_to_first_token_seconds", "From arrival to the first token.", _SECONDS
            ),
            "tokens_per_second": histogram("tokens_per_second", "Decode speed of each request.", _SPEEDS),
        }
        self._drafted = counter("draft_tokens", "Drafted tokens, by prompt depth.", "depth")
        self._accepted = counter("draft_accepted_tokens", "Accepted draft tokens, by prompt depth.", "depth")

    def count(self, model: str, outcome: str) -> None:
        self._requests.labels(_label(model), outcome).inc()

    def observe(self, model: str, figures: Mapping[str, Any], usage: Usage) -> None:
        model = _label(model)
        for key, counter in self._tokens.items():
            counter.labels(model).inc(figures[key])
        for key, histogram in self._spreads.items():
            if figures[key] is not None:
                histogram.labels(model).observe(figures[key])
        if drafted := usage.figure("draft_n"):
            depth = depth_of(figures["prompt_tokens"])
            self._drafted.labels(model, depth).inc(drafted)
            self._accepted.labels(model, depth).inc(usage.figure("draft_n_accepted"))

    async def render(self, fleet: Fleet, models: Sequence[Mapping[str, Any]], usage: KeyUsage) -> bytes:
        """Asks only engines that are ready, and takes no lease: a poll neither wakes a model nor holds it."""
        engines = [engine for model in fleet.models.values() if (engine := model.supervisor.serving)]
        answers = await asyncio.gather(*(engine.kind.metrics(engine) for engine in engines))
        families: dict[str, dict[str, None]] = {}
        for engine, text in zip(engines, answers, strict=True):
            _add_engine_lines(families, _label(engine.plan.name), text)
        theirs = "".join(f"{line}\n" for lines in families.values() for line in lines)
        return (
            generate_latest(self._registry)
            + generate_latest(_Snapshot(models))
            + generate_latest(usage)
            + theirs.encode(errors="replace")
        )


def _add_engine_lines(families: dict[str, dict[str, None]], model: str, text: str) -> None:
    """Lines of one family stay together, and its HELP and TYPE appear once.

    prometheus_client's parser would add `_total` to the names of some of the engine's counters.
    """
    label = 'model="' + model.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
    family = ""
    for line in filter(None, text.splitlines()):
        if line.startswith("#"):
            with suppress(IndexError):
                family = line.split()[2]
        elif "{" in line:
            line = line.replace("{", "{" + label + ",", 1)
        else:
            line = line.replace(" ", "{" + label + "} ", 1)
        families.setdefault(family, {})[line] = None
