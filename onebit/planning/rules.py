"""Applying a device profile's rules to the final request."""

from collections.abc import Iterator
from dataclasses import replace

from onebit.config.devices import Rule, When, device_profile
from onebit.config.schema import DEVICES
from onebit.errors import RefusedError, UsageError, did_you_mean
from onebit.planning.environment import Environment
from onebit.planning.facts import Facts, Notice
from onebit.planning.flags import Flags, parse


class RuleRefusalError(RefusedError):
    """Another device may have no such rule."""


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
        (when.context_over, flags.number("-c", 0)),
        (when.ubatch_over, flags.number("-ub", 512)),
        (when.draft_max_over, flags.number("--spec-draft-n-max", 0)),
    )
    yield from (found > limit for limit, found in over if limit is not None)
    if when.inherited:
        yield when.inherited in env.inherited and when.inherited not in env.entries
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


def standing_rules(facts: Facts) -> list[Rule]:
    """The rules about an engine family as such. An unknown engine with an HRX device is taken to be that fork."""
    family = facts.engine.family or facts.device.name
    ignored = facts.stack.settings.ignore_rule
    return [r for r in facts.device.rules if r.family == family and r.when == When() and r.id not in ignored]


def apply_rules(facts: Facts, flags: Flags, env: Environment) -> list[Notice]:
    """Changes flags and env, and raises the first refusal."""
    notices = []
    family = facts.engine.family
    for rule in facts.device.rules:
        if (rule.family and family not in (rule.family, None)) or not all(
            _conditions(rule.when, facts, flags, env)
        ):
            continue
        if rule.id in facts.stack.settings.ignore_rule:
            notices.append(
                Notice(rule.id, f"Rule {rule.id} is ignored, as asked. {rule.why}", "Run `onebit verify`.")
            )
        elif rule.family and family is None:
            if rule.verdict:
                notices.append(
                    Notice(rule.id, f"If this engine is of the {rule.family} family: {rule.why}", rule.hint)
                )
        elif rule.verdict == "refuse":
            raise RuleRefusalError(f"Refused by rule {rule.id}. {rule.why}", rule.hint)
        else:
            notices += _act(rule, flags, env)
    return notices


def _act(rule: Rule, flags: Flags, env: Environment) -> Iterator[Notice]:
    source = f"rule {rule.id}"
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
