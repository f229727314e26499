"""What a check found, and how two setups' findings compare."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

Result = Literal["pass", "warn", "fail", "skip"]


@dataclass(frozen=True)
class Check:
    result: Result
    detail: str
    hint: str = ""
    applies: bool = True
    """False for a skip that leaves nothing unproven, such as a draft check without a draft."""
    name: str = ""

    def named(self, name: str) -> "Check":
        return replace(self, name=name)

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "result": self.result, "detail": self.detail, "hint": self.hint}


def not_applicable(why: str) -> Check:
    return Check("skip", why, applies=False)


def judged_answers(checks: Sequence[Check]) -> bool:
    """Whether the first check could tell sense from garbage. If it could not, the others prove little."""
    return checks[0].result != "skip"


def passed(checks: Sequence[Check]) -> bool:
    return judged_answers(checks) and all(check.result != "fail" for check in checks)


def doubtful(checks: Sequence[Check]) -> list[Check]:
    """Gives the checks that apply and did not pass."""
    return [check for check in checks if check.applies and check.result != "pass"]


def regressions(before: Sequence[Check], after: Sequence[Check]) -> list[Check]:
    """Gives what passed before and no longer does, and every failure that is new."""
    earlier = {check.name: check.result for check in before}
    return [
        check
        for check in doubtful(after)
        if earlier.get(check.name) == "pass" or (check.result == "fail" and earlier.get(check.name) != "fail")
    ]
