"""An engine's environment: what onebit sets and unsets on top of what it inherited, and why."""

from collections.abc import Iterable, Iterator, Mapping

from onebit.config.devices import Rule
from onebit.config.layers import Origin, Source, Stack
from onebit.host.rocm import can_run, overridden_gfx
from onebit.plan.values import Notice, Reason


def applied(changes: Mapping[str, str | None], inherited: Mapping[str, str]) -> dict[str, str]:
    """The inherited environment with a plan's changes. None unsets."""
    return {name: value for name, value in {**inherited, **changes}.items() if value is not None}


def harmful_exports(
    rules: Iterable[Rule], stack: Stack, inherited: Mapping[str, str], gfx: str | None
) -> Iterator[tuple[Reason, Notice]]:
    """The exported variables that must not reach the engine. What the settings give or hide is left to them."""
    override = overridden_gfx(inherited)
    is_unfit = bool(override and gfx and not can_run(gfx, override))
    for rule in rules:
        name, _, harmful = (rule.drop_exported or "").partition("=")
        is_set = name in inherited and harmful in ("", inherited[name].strip())
        is_asked_for = rule.id in stack.settings.ignore_rule or any(name in each.env for each in stack.layers)
        if is_set and not is_asked_for and rule.when.unfit_gfx_override in (None, is_unfit):
            message = f"The exported {name} is dropped. {rule.why}"
            notice = Notice(rule.id, message, f"To use it, give --env {name}=VALUE.")
            yield Reason(name, None, Source(Origin.RULE, rule.id), rule.why), notice


class EnvironmentChanges:
    def __init__(self, inherited: Mapping[str, str]) -> None:
        self.inherited = inherited
        self.entries: dict[str, Reason] = {}
        self.notices: list[Notice] = []

    def get(self, name: str) -> str | None:
        return self.entries[name].value if name in self.entries else self.inherited.get(name)

    def set(self, name: str, value: str | None, source: Source, why: str) -> None:
        """A value of None unsets the variable."""
        self.entries[name] = Reason(name, value, source, why)

    def merge(self, name: str, items: str, source: Source, why: str) -> None:
        """Adds to a list that is separated by commas."""
        merged = (item.strip() for item in f"{self.get(name) or ''},{items}".split(","))
        self.set(name, ",".join(dict.fromkeys(filter(None, merged))), source, why)

    def drop_harmful(self, rules: Iterable[Rule], stack: Stack, gfx: str | None) -> None:
        for reason, notice in harmful_exports(rules, stack, self.inherited, gfx):
            self.entries[reason.target] = reason
            self.notices.append(notice)

    @property
    def changes(self) -> dict[str, str | None]:
        return {name: entry.value for name, entry in self.entries.items()}
