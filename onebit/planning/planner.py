"""The planner: a pure function from facts to the engine's command line, with a reason for every part."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from onebit.config.values import MIB
from onebit.errors import RefusedError, UsageError
from onebit.models.projector import output_width
from onebit.planning import anatomy
from onebit.planning.environment import Environment
from onebit.planning.facts import Facts, Notice, Plan, Reason, hide_secret
from onebit.planning.flags import Flags, flag, parse
from onebit.planning.memory import context_of
from onebit.planning.request import requested_flags
from onebit.planning.rules import apply_rules, check_ignored, standing_rules
from onebit.planning.sizing import Sizer
from onebit.planning.speculation import add_speculation
from onebit.planning.spelling import spell

# --rpc must come before any flag that names a device.
_FIRST = ("-m", "--alias", "--rpc", "--device", "-ngl", "-np", "-c", "-kvu")
_IMAGE_TOKENS = 2048


def environment_for(facts: Facts) -> Environment:
    env = Environment(facts.stack, facts.inherited, facts.engine.vocabulary)
    if facts.device.name == "hrx":
        env.point_to_libhsa(facts.libhsa)
    return env


def plan(facts: Facts) -> Plan:
    settings = facts.stack.settings
    check_ignored(settings.ignore_rule)
    mode = _mode(facts)
    aliases = tuple(dict.fromkeys(settings.alias or (facts.name.replace(",", "_"),)))
    flags = requested_flags(facts.stack, facts.engine.vocabulary)
    _add_model(facts, flags, mode, aliases)
    _add_device(facts, flags)
    if mode == "chat":
        add_speculation(facts, flags)

    def lay_out(sized: Flags) -> None:
        with suppress(RefusedError):
            apply_rules(facts, sized, environment_for(facts))

    sizer = Sizer(facts, flags, mode, lay_out)
    flags, env = sizer.choose(), environment_for(facts)
    notices = [*facts.notices, *env.notices, *apply_rules(facts, flags, env)]
    why = "Each slot owns its share of the context. Stated, since a variable or config.ini could change it."
    flags.default(flag("--no-kv-unified", None, "onebit", why, optional=True))
    sizer.add_prompt_cache(flags)
    ordered = sorted(flags, key=lambda each: _FIRST.index(each.key) if each.key in _FIRST else len(_FIRST))
    spelled = list(spell(ordered, facts.engine.vocabulary))

    context = context_of(flags)
    _check_context(context)
    memory = sizer.estimator.estimate(flags)
    if not memory.fits:
        misfit = sizer.misfit(flags, memory)
        if settings.memory_check:
            raise misfit
        notices.append(Notice("memory", misfit.message, "It is started anyway, as asked."))
    total = context.cells * context.streams
    share = min(total // context.slots, flags.number("--kv-unified-per-slot", total))
    longest = _longest_context(facts, flags) or share
    notices += _cautions(facts, flags, longest if share > anatomy.padded(longest) else None)

    return Plan(
        name=aliases[0],
        aliases=aliases,
        argv=(str(facts.engine.path), *(word for each in spelled for word in each.words)),
        env=env.changes,
        device=facts.device.name,
        mode=mode,
        slots=context.slots,
        ctx_size=total,
        ctx_per_slot=min(share, longest),
        kv_unified=context.unified,
        batch_size=flags.number("-b", 2048),
        ubatch_size=context.ubatch,
        kv_types=(context.type_k, context.type_v),
        speculation=flags.text("--spec-type") or None,
        repeatable=all(rule.repeatable for rule in standing_rules(facts)),
        default_output=max(flags.number("-n", 0), 0) or None,
        memory=memory,
        reasons=(
            *(Reason(each.spelling, each.value, each.source, each.why) for each in spelled),
            *(replace(each, value=hide_secret(name, each.value)) for name, each in env.entries.items()),
        ),
        warnings=tuple(notices),
        facts=facts,
    )


def _mode(facts: Facts) -> str:
    settings, role = facts.stack.settings, facts.model.role
    if role in ("projector", "draft"):
        option = "--mmproj" if role == "projector" else "--draft"
        raise UsageError(
            f"{facts.model.path.name} is a {role}, which cannot be served alone.",
            f"Name the model that it belongs to, and give this file with {option}.",
        )
    if settings.reranking or (role == "reranking" and settings.reranking is None and not settings.embedding):
        return "reranking"
    return (
        "embedding" if settings.embedding or (role == "embedding" and settings.embedding is None) else "chat"
    )


def _add_model(facts: Facts, flags: Flags, mode: str, aliases: tuple[str, ...]) -> None:
    stack, model = facts.stack, facts.model

    def source(key: str, otherwise: str) -> str:
        return stack.source(key) if key in stack.given else otherwise

    shards = f", the first of {len(model.files)} shards" if len(model.files) > 1 else ""
    flags.set(
        flag("-m", model.path, source("model", source("default_model", "library")), f"The model{shards}.")
    )
    # The engine sorts its aliases and answers under the first, so it gets only the public name.
    flags.set(
        flag("--alias", aliases[0], source("alias", "onebit"), "The name in the engine's answers.", True)
    )
    if mode != "chat":
        flags.set(flag(f"--{mode}", None, source(mode, "model file"), f"This model is served for {mode}."))
    if mode == "embedding" and not model.number("pooling_type"):
        flags.default(
            flag("--pooling", "mean", "onebit", "The model names no pooling, and /v1/embeddings needs one.")
        )
    if projector := facts.projector:
        if projector.role != "projector":
            raise UsageError(f"{projector.path.name} is not a projector.", "Name the model's mmproj file.")
        flags.set(flag("--mmproj", projector.path, source("mmproj", "library"), "This model's projector."))
        if not flags.get("-b") and facts.engine.family != "hrx" and facts.device.name != "hrx":
            flags.default(flag("-ub", _IMAGE_TOKENS, "onebit", "An image must fit one micro-batch."))
    if flags.number("-ub", 0) > 2048:
        flags.default(
            flag("-b", flags.text("-ub"), "onebit", "The engine would cut -ub down to its default -b.")
        )
    if facts.kept_cache_dir:
        why = "Where slots are saved over a stop."
        flags.set(flag("--slot-save-path", facts.kept_cache_dir, stack.source("keep_cache"), why))


def _add_device(facts: Facts, flags: Flags) -> None:
    devices, stack = facts.accelerators, facts.stack
    source = "auto" if stack.settings.device == "auto" else stack.source("device")
    why = facts.device_why + (
        " Named, so that a missing GPU is an error and not a slow run." if devices else ""
    )
    flags.default(flag("--device", ",".join(each.id for each in devices) or "none", source, why))
    if stack.settings.rpc:
        flags.set(flag("--rpc", ",".join(stack.settings.rpc), stack.source("rpc"), "The workers."))
        if len(devices) > 1 and all(each.capacity for each in devices):
            shares = ",".join(str((each.capacity or 0) // MIB) for each in devices)
            flags.default(
                flag("-ts", shares, "onebit", "Layers are shared out by each device's memory, in MiB.")
            )
    if devices and (stack.settings.rpc or facts.model.layers >= 99):
        flags.default(
            flag("-ngl", max(99, facts.model.layers + 1), "onebit", "Puts every layer on the devices.")
        )
    for each in parse(facts.device.args, "device profile", None):
        flags.default(replace(each, why=facts.device.why[each.key], optional=not each.values))
    flags.default(
        flag("-fit", "off", "onebit", "The sizes are planned, so the engine must not change them.", True)
    )


def _longest_context(facts: Facts, flags: Flags) -> int | None:
    """The training context, at which the engine caps a slot, as an override or YaRN changes it."""
    model = facts.model
    overridden = re.search(r"\.context_length=int:(\d{1,10})", flags.text("--override-kv"))
    training = int(overridden[1]) if overridden else model.training_context
    scale = flags.real("--rope-scale") or 1 / (flags.real("--rope-freq-scale") or 1)
    if scale == 1 or flags.text("--rope-scaling", str(model.get("rope.scaling.type"))) != "yarn":
        return training
    original = flags.number("--yarn-orig-ctx", 0) or model.number("rope.scaling.original_context_length")
    return int(min((original or training or 0) * scale, 2**31))


def _check_context(context: anatomy.Context) -> None:
    if context.total >= 2**31:
        raise UsageError(
            f"A context of {context.total} tokens is more than the engine can count.", "Ask for less."
        )
    if not context.flash_attention and context.type_v not in ("f16", "bf16", "f32"):
        raise UsageError(
            f"A {context.type_v} V cache needs flash attention.", "Use --flash-attn on, or --cache-type f16."
        )


def _cautions(facts: Facts, flags: Flags, capped_at: int | None) -> Iterator[Notice]:
    model = facts.model
    if model.architecture not in anatomy.KNOWN:
        message = (
            f"The memory estimate does not know the architecture {model.architecture}, so it may be off."
        )
        yield Notice("unknown-architecture", message, "Leave some memory spare, or set --memory-floor.")
    if capped_at:
        message = f"The engine caps each slot at the training context of {capped_at} tokens."
        yield Notice("context-over-training", message, "Ask for less context, or for more slots.")
    width = output_width(facts.projector) if facts.projector else None
    if width and width != model.number("embedding_length"):
        message = f"The projector's width is {width} and the model's {model.number('embedding_length')}."
        yield Notice("projector-width", message, "Check that the two belong together.")
    if facts.accelerators and flags.text("-ngl") == "0":
        yield Notice(
            "no-gpu-layers", "With 0 GPU layers, the model runs on the CPU.", "Leave out --gpu-layers."
        )
    if flags.is_on("--context-shift"):
        yield Notice("context-shift", "With --context-shift, long replies lose the start of their prompt.")
