"""One model's recent requests, and the slow faults that only show across them."""

import time
from collections import deque
from typing import Any

from onebit.engines.usage import Usage
from onebit.plan.values import Notice

DEPTHS = {"0-1k": 1024, "1k-4k": 4096, "4k-16k": 16384, "16k+": float("inf")}
_ENOUGH_DRAFTED = 128
_LONG_TURN = 2048
_UNCACHED_TURNS = 4


def depth_of(prompt_tokens: int) -> str:
    return next(name for name, limit in DEPTHS.items() if prompt_tokens < limit)


class History:
    def __init__(self) -> None:
        self.requests = 0
        self.recent: deque[dict[str, Any]] = deque(maxlen=120)
        self.warnings: dict[str, Notice] = {}
        self._drafts: dict[str, deque[tuple[int, int]]] = {depth: deque(maxlen=50) for depth in DEPTHS}
        self._uncached_turns = 0

    def add(self, usage: Usage, ended_at: float) -> tuple[dict[str, Any], list[Notice]]:
        """Gives the request's figures, and the warnings that are new."""
        known, prompt, cached = set(self.warnings), usage.prompt_tokens, usage.cached_tokens
        self.recent.append(
            {
                "time": time.time() - (time.monotonic() - ended_at),
                "ttft_seconds": usage.ttft_seconds,
                "tokens_per_second": usage.tokens_per_second(ended_at),
                "prompt_tokens": prompt,
                "cached_tokens": cached,
                "completion_tokens": usage.completion_tokens,
            }
        )
        if drafted := int(usage.figure("draft_n")):
            self._drafts[depth_of(prompt)].append((drafted, int(usage.figure("draft_n_accepted"))))
            self._set("acceptance-collapse", self._collapse())
        if prompt >= _LONG_TURN and usage.tells_of_cache:
            self._uncached_turns = self._uncached_turns + 1 if cached < prompt // 20 else 0
            self._set("no-cache-reuse", self._no_reuse())
        return self.recent[-1], [notice for name, notice in self.warnings.items() if name not in known]

    def _set(self, name: str, found: tuple[str, str] | None) -> None:
        if found:
            self.warnings[name] = Notice(name, *found)
        else:
            self.warnings.pop(name, None)

    def acceptance(self) -> list[dict[str, Any]]:
        return [
            {"depth": depth, "drafted": sum(d for d, _ in each), "accepted": sum(a for _, a in each)}
            for depth, each in self._drafts.items()
        ]

    def _collapse(self) -> tuple[str, str] | None:
        rates = [
            (e["depth"], e["accepted"] / e["drafted"])
            for e in self.acceptance()
            if e["drafted"] >= _ENOUGH_DRAFTED
        ]
        hint = "Speculation is costing speed there. Compare with `onebit bench`, or use --spec none."
        for depth, rate in rates:
            shallow = f"{rates[0][1]:.2f} at {rates[0][0]}"
            if rate < rates[0][1] / 4 and rates[0][1] >= 0.3:
                return (
                    f"Draft acceptance falls from {shallow} prompt tokens to {rate:.2f} at {depth}.",
                    hint,
                )
            if rate < 0.02:
                return f"Draft acceptance is {rate:.2f} at {depth} prompt tokens.", hint
        return None

    def _no_reuse(self) -> tuple[str, str] | None:
        if self._uncached_turns < _UNCACHED_TURNS:
            return None
        return (
            f"{self._uncached_turns} long prompts in a row reused nothing of the prompt cache.",
            "If they are one conversation, the client changes the prompt's start, or --cache-ram is too small.",
        )
