"""Whether a candidate engine is faster than the baseline: a rule, and its pure application."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any, Literal

Verdict = Literal["better", "no-gain", "slower", "incorrect", "unavailable", "inconclusive"]
LANES = (
    *("prefill", "prefill-deep", "decode", "decode-deep", "concurrent"),
    *("gaps", "first-token-shared", "slowest-token-shared", "prefill-shared"),
)
_MAY_GIVE_WAY = {"prefill-shared": 23.0}
"""In percent. A long prompt may take 1.3 times as long, so that a chat beside it is answered."""
Speeds = Mapping[str, Sequence[float]]
"""Tokens a second by lane, one figure for each repeat."""


@dataclass(frozen=True)
class SpeedRule:
    """What counts as faster or slower. All figures are percentages."""

    min_gain: float = 5.0
    targets: tuple[str, ...] = LANES
    max_loss: float = 2.0
    doubtful_loss: float = 5.0
    busy_margin: float = 20.0
    max_memory_growth: float = 10.0

    def __str__(self) -> str:
        lanes = "any lane" if self.targets == LANES else " or ".join(self.targets)
        return (
            f"better: more than {self.min_gain:g}% faster in {lanes}, in the median and in every repeat, "
            "with no regression in correctness, cache, concurrency, memory or recovery. "
            f"slower: a lane is down more than {self.max_loss:g}% in every repeat."
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"text": str(self)}


def gains(baseline: Sequence[float], candidate: Sequence[float]) -> list[float]:
    """In percent, for each pair of neighbouring runs."""
    return [round((new / old - 1) * 100, 9) for old, new in zip(baseline, candidate, strict=True)]


def judge(
    rule: SpeedRule, baseline: Speeds, candidate: Speeds, *, identical: bool = False, busy: bool = False
) -> tuple[Verdict, str]:
    """Gives the verdict and its reason. `identical` is said of the engines' files, `busy` of the machine."""
    if identical:
        return "no-gain", "The two engines are the same files, so any difference is noise."
    changes = {lane: gains(baseline[lane], candidate[lane]) for lane in baseline if lane in candidate}
    targeted = {lane: found for lane, found in changes.items() if lane in rule.targets}
    margin = rule.busy_margin if busy else 0

    def shown(lanes: list[str]) -> str:
        return ", ".join(f"{lane} {median(changes[lane]):+.1f}%" for lane in lanes)

    losses = {lane: [each + _MAY_GIVE_WAY.get(lane, 0) for each in found] for lane, found in changes.items()}
    if down := [lane for lane, found in losses.items() if max(found) < -rule.max_loss - margin]:
        return "slower", f"Down in every repeat: {shown(down)}."
    if not targeted:
        return "inconclusive", "No targeted lane could be measured."
    if unsure := [
        lane
        for lane, found in losses.items()
        if median(found) < -rule.doubtful_loss or max(found) < -rule.max_loss
    ]:
        why = "the machine was busy" if busy else "not in every repeat"
        return "inconclusive", f"Down in the median, but {why}: {shown(unsure)}."
    if up := [lane for lane, found in targeted.items() if min(found) > rule.min_gain + margin]:
        return "better", f"Up in every repeat: {shown(up)}."
    if busy:
        return (
            "inconclusive",
            f"The machine was busy, and no lane moved by the further {margin:g}% that this calls for.",
        )
    if unsure := [lane for lane, found in targeted.items() if median(found) > rule.min_gain]:
        return "inconclusive", f"Up in the median, but not in every repeat: {shown(unsure)}."
    return "no-gain", f"No targeted lane gained more than {rule.min_gain:g}%: {shown(list(targeted))}."
