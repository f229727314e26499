"""Applies the rules to llama-server's flags and variables. The rules themselves are data, in profiles/devices/."""

from collections.abc import Iterator
from dataclasses import replace

from onebit.config.devices import Rule, When, device_profile
from onebit.config.layers import Origin, Source
from onebit.config.schema import DEVICES
from onebit.engines.llama.planning.environment import Environment
from onebit.engines.llama.planning.facts import Facts
from onebit.engines.llama.planning.flags import DEFAULT_UBATCH, Flags, parse
from onebit.errors import RefusedError, UsageError, did_you_mean
from onebit.plan.values import Notice


class RuleRefusalError(RefusedError):
    """A rule refused this launch. Another device may work."""


def _mode(flags: Flags) -> str:
    return next((mode for mode in ("reranking", "embedding") if flags.is_on(f"--{mode}")), "chat")


def _conditions(when: When, facts: Facts, flags: Flags, env: Environment) -> Iterator[bool]:
    """A fact that is unknown satisfies no condition."""
    model, gfx = facts.model, facts.gpu.gfx if facts.gpu else None
    truths = (
        (when.several_slots, flags.number("-np", 1) > 1),
        (when.delta_net, model.delta_net),
        (when.mla, model.mla),
    )
    yield from (wanted == found for wanted, found in truths if wanted is not None)
    among = (
        (when.mode, [_mode(flags)]),
        (when.flash_attn, [flags.text("-fa", "auto")]),
        (when.architecture, [model.architecture]),
        (when.weight_types, list(model.weight_types)),
        (when.speculation, flags.text("--spec-type").split(",")),
        (when.gfx, [gfx] if gfx else []),
    )
    yield from (any(each in wanted for each in found) for wanted, found in among if wanted is not None)
    outside = (
        (when.gfx_not, [gfx] if gfx else []),
        (when.kv_type_not, [flags.text("-ctk", "f16"), flags.text("-ctv", "f16")]),
    )
    yield from (any(each not in barred for each in found) for barred, found in outside if barred is not None)
    over = (
        (when.slots_over, flags.number("-np", 1)),
        (when.context_over, flags.number("-c", 0)),
        (when.ubatch_over, flags.number("-ub", DEFAULT_UBATCH)),
        (when.draft_max_over, flags.number("--spec-draft-n-max", 0)),
    )
    yield from (found > limit for limit, found in over if limit is not None)
    if when.variable_set:
        name, _, value = when.variable_set.partition("=")
        yield env.get(name) == (value or "1")


def check_ignored(ignored: tuple[str, ...]) -> None:
    known = {rule.id for device in DEVICES for rule in device_profile(device).rules} if ignored else set()
    for rule_id in ignored:
        if rule_id not in known:
            raise UsageError(
                f"There is no rule {rule_id!r}.",
                f"{did_you_mean(rule_id, known)}`onebit plan` names the rules.",
            )


def unconditional_rules(facts: Facts, mode: str = "chat") -> list[Rule]:
    """The rules in force that have no condition, or only one on the mode."""
    ignored = facts.stack.settings.ignore_rule
    return [
        rule
        for rule in facts.rules
        if rule.when == When(mode=rule.when.mode)
        and mode in (rule.when.mode or (mode,))
        and rule.id not in ignored
    ]


def matching_rules(facts: Facts, flags: Flags, env: Environment) -> Iterator[Rule]:
    """Each is matched when it is reached, so it sees what earlier ones have changed."""
    for rule in facts.rules:
        if not rule.drop_exported and all(_conditions(rule.when, facts, flags, env)):
            yield rule


def apply_rules(facts: Facts, flags: Flags, env: Environment) -> list[Notice]:
    """Changes flags and env, and raises the first refusal."""
    notices = []
    for rule in matching_rules(facts, flags, env):
        if rule.id in facts.stack.settings.ignore_rule:
            notices.append(
                Notice(rule.id, f"Rule {rule.id} is ignored, as asked. {rule.why}", "Run `onebit verify`.")
            )
        elif rule.verdict == "refuse":
            raise _refusal(rule, facts)
        else:
            notices += _act(rule, flags, env)
    return notices


def _refusal(rule: Rule, facts: Facts) -> RuleRefusalError:
    hint = rule.hint
    if rule.pins and not facts.engine.pin and facts.engine.flag_table:
        hint += (
            " This engine was not built from a pin, so it gets the strictest rules."
            f" If it has the fix, add --ignore-rule {rule.id} and run `onebit verify`."
        )
    elif rule.pins and not facts.engine.pin:
        hint += " Until an engine is built, a plan gets the strictest rules."
    return RuleRefusalError(f"Refused by rule {rule.id}. {rule.why}", hint)


def _act(rule: Rule, flags: Flags, env: Environment) -> Iterator[Notice]:
    source = Source(Origin.RULE, rule.id)
    if rule.verdict:
        yield Notice(rule.id, rule.why, rule.hint)
    for new in parse(rule.args, source, None):
        old = flags.get(new.key)
        if old and (old.on, old.values) != (new.on, new.values):
            message = f"{old.spelling} from {old.source} is replaced by {new.spelling}. {rule.why}"
            yield Notice(rule.id, message, f"{rule.hint} To keep it, add --ignore-rule {rule.id}.")
        flags.set(replace(new, why=rule.why, optional=not new.on))
    for name, items in rule.merge_env.items():
        env.merge(name, items, source, rule.why)
    for name, value in rule.env.items():
        env.set(name, value, source, rule.why)
