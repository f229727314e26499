"""The planner: a pure function from facts to the engine's command line, with a reason for every part."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from onebit.config.devices import STRICTEST_HRX_PIN
from onebit.config.layers import ONEBIT, derived
from onebit.engines.llama.planning import vision
from onebit.engines.llama.planning.apply_rules import (
    apply_rules,
    check_ignored,
    matching_rules,
    unconditional_rules,
)
from onebit.engines.llama.planning.device_flags import add_device_defaults, add_layout
from onebit.engines.llama.planning.environment import environment_for
from onebit.engines.llama.planning.facts import Facts
from onebit.engines.llama.planning.flag_table import BUILT_IN
from onebit.engines.llama.planning.flags import (
    DEFAULT_BATCH,
    DEFAULT_UBATCH,
    JOINED,
    Flags,
    flag,
    flags_of,
    lookup,
)
from onebit.engines.llama.planning.layout import given_shares, picks_devices_by_position, placed_by_engine
from onebit.engines.llama.planning.memory import Estimator, context_of
from onebit.engines.llama.planning.pauses import limit_pauses, tokens_of_streams
from onebit.engines.llama.planning.prompt_cache import add_prompt_cache, limit_checkpoints, widen_checkpoints
from onebit.engines.llama.planning.request import requested_flags
from onebit.engines.llama.planning.sizing import Sizer
from onebit.engines.llama.planning.speculation import add_speculation, may_default_to_mtp, speculation_notices
from onebit.engines.llama.planning.spelling import spell
from onebit.engines.llama.planning.ways_out import WaysOut
from onebit.errors import OnebitError, RefusedError, UsageError
from onebit.models.chosen import output_width
from onebit.models.facts import ModelFacts
from onebit.plan import architectures, kv_cache
from onebit.plan.placement import Placement
from onebit.plan.purposes import has_projector_for, mode_of
from onebit.plan.values import Limits, Notice, Plan, Reason, public_names

# --rpc must come before any flag that names a device.
_LEADING_FLAGS = ("-m", "--alias", "--rpc", "--device", "-ngl", "-np", "-c", "-kvu")


def plan(facts: Facts) -> Plan:
    """A model's own MTP head is used unasked only where it costs nothing but memory that was spare."""
    plain = _plan(facts)
    if plain.speculation or not may_default_to_mtp(facts, plain):
        return plain
    with suppress(OnebitError):
        drafting = _plan(replace(facts, stack=facts.stack.over(derived("model file"), spec="mtp")))
        holds_drafts = tokens_of_streams(flags_of(drafting.argv)) <= drafting.limits.batch_size
        if holds_drafts and drafting.memory.fits and _speed_factors(drafting) == _speed_factors(plain):
            return replace(drafting, stack=facts.stack, own_choices=drafting.own_choices | {"spec"})
    return plain


def _speed_factors(made: Plan) -> tuple[object, ...]:
    """Not the whole placement, in which a head with experts counts as one more layer of them."""
    assert made.placement
    return made.limits, made.placement.split, made.placement.expert_layers_in_ram


def _plan(facts: Facts) -> Plan:
    settings = facts.stack.settings
    check_ignored(settings.ignore_rule)
    mode = mode_of(settings, facts.model, facts.projector)
    aliases = tuple(dict.fromkeys(settings.alias or public_names(facts.name)))
    flags = requested_flags(facts.stack, facts.engine.flag_table)
    _add_model(facts, flags, mode, aliases)
    if mode == "chat":
        add_speculation(facts, flags)
    add_device_defaults(facts, flags)
    estimator = Estimator(facts, flags)
    if mode == "chat":
        limit_checkpoints(estimator, flags)
    unplanned_devices = _unplanned_devices(facts, flags)
    sizing = Sizer(estimator, flags, mode).choose()
    ways_out = WaysOut(estimator, flags, mode, sizing)
    flags, estimator = sizing.flags.copy(), estimator.with_layout(sizing.layout)
    placement = _placement(estimator, flags)
    add_layout(estimator, flags)
    widen_checkpoints(estimator, flags)
    facts = replace(facts, accelerators=sizing.layout.devices)

    env = environment_for(facts)
    notices = [*facts.notices, *unplanned_devices, *env.notices, *apply_rules(facts, flags, env)]
    why = "Each slot owns its share of the context. Stated, since a variable or config.ini could change it."
    flags.default(flag("--no-kv-unified", None, ONEBIT, why, optional=True))
    least_batch_size = limit_pauses(facts, flags) if mode == "chat" else None
    parking, parking_reasons = add_prompt_cache(estimator, flags, mode)
    position = {key: at for at, key in enumerate(_LEADING_FLAGS)}
    ordered = sorted(flags, key=lambda each: position.get(each.key, len(position)))
    spelled = list(spell(ordered, facts.engine.flag_table))

    context = context_of(flags)
    _check_context(context)
    _check_system_config(facts, flags)
    memory = estimator.estimate(flags, parked=parking.memory_bytes)
    if not memory.fits:
        misfit = ways_out.refusal(memory)
        if settings.memory_check:
            raise misfit
        notices.append(Notice("memory", misfit.message, "It is started anyway, as asked."))
    elif (
        shortfall := ways_out.small_context()
        or ways_out.held_back_by_gtt()
        or ways_out.experts_held_back_by_cache()
    ):
        notices.append(shortfall)
    limits, capped_at = _limits(facts, flags, context)
    notices += speculation_notices(facts, flags, any(each.state_bytes for each in estimator.caches))
    notices += _cautions(facts, flags, capped_at)

    in_force = [rule for rule in matching_rules(facts, flags, env) if rule.id not in settings.ignore_rule]
    return Plan(
        kind="llama",
        name=aliases[0],
        aliases=aliases,
        argv=(str(facts.engine.path), *(word for each in spelled for word in each.words)),
        env=env.changes,
        device=facts.device.name,
        mode=mode,
        limits=replace(limits, least_batch_size=least_batch_size),
        memory=memory,
        engine=facts.engine,
        model=facts.model,
        stack=facts.stack,
        draft=facts.draft if any(each.key == "--spec-type" for each in spelled) else None,
        projector=facts.projector,
        accelerators=facts.accelerators,
        placement=placement,
        ram_total=facts.machine.ram_total,
        speculation=flags.text("--spec-type") or None,
        repeatable=all(rule.repeatable for rule in unconditional_rules(facts)),
        long_prompt_rule=next((rule for rule in in_force if rule.check_long_prompt), None),
        parking=parking,
        kept_cache_dir=facts.kept_cache_dir,
        file_names=public_names(facts.name),
        own_choices=frozenset(_own_choices(facts, flags)),
        more_context=next(
            (rule.hint for rule in unconditional_rules(facts, mode) if rule.max_auto_context), ""
        ),
        reasons=(
            *(Reason(each.spelling, each.value, each.source, each.why) for each in spelled),
            *parking_reasons,
            *env.entries.values(),
        ),
        warnings=tuple(notices),
        gathered_at=facts.gathered_at,
    )


def _add_model(facts: Facts, flags: Flags, mode: str, aliases: tuple[str, ...]) -> None:
    model, source = facts.model, facts.stack.source
    shards = f", the first of {len(model.files)} shards" if len(model.files) > 1 else ""
    chosen_by = source("model", source("default_model", derived("library")))
    flags.set(flag("-m", model.path, chosen_by, f"The model{shards}."))
    # The engine sorts its aliases and answers under the first, so it gets only the public name.
    why = "The name in the engine's answers."
    flags.set(flag("--alias", aliases[0], source("alias", ONEBIT), why, optional=True))
    if mode in ("embedding", "reranking"):
        why = f"This model is served for {mode}."
        flags.set(flag(f"--{mode}", None, source(mode, source("purpose", derived("model file"))), why))
    elif mode != "chat":
        if not has_projector_for(mode, facts.projector):
            raise UsageError(
                f"{model.path.name} has no projector for {mode}.",
                "Give its mmproj file with --mmproj. For Whisper, add its server as an engine of --kind openai.",
            )
        why = "A recording is not continued, and one key's must not show in another's time."
        flags.set(flag("--no-cache-prompt", None, ONEBIT, why, optional=True))
    if mode == "embedding" and not model.number("pooling_type"):
        why = "The model names no pooling, and /v1/embeddings needs one."
        flags.default(flag("--pooling", "mean", ONEBIT, why))
    if projector := facts.projector:
        if projector.role != "projector":
            raise UsageError(f"{projector.path.name} is not a projector.", "Name the model's mmproj file.")
        why = "This model's projector."
        flags.set(flag("--mmproj", projector.path, source("mmproj", derived("library")), why))
        if not flags.get("-b") and facts.engine.pin_for_rules(facts.device.name) != STRICTEST_HRX_PIN:
            _fit_an_image(projector, flags)
    if flags.number("-ub", 0) > DEFAULT_BATCH:
        why = "The engine would cut -ub down to its default -b."
        flags.default(flag("-b", flags.text("-ub"), ONEBIT, why))


def _fit_an_image(projector: ModelFacts, flags: Flags) -> None:
    tokens = min(kv_cache.padded(vision.tokens_in_one_ubatch(projector, flags)), DEFAULT_BATCH)
    if tokens > DEFAULT_UBATCH:
        flags.default(flag("-ub", tokens, ONEBIT, "This model needs a whole image in one micro-batch."))


def _own_choices(facts: Facts, flags: Flags) -> Iterator[str]:
    for setting, name in (("parallel", "-np"), ("ctx_per_slot", "-c")):
        is_asked = setting == "ctx_per_slot" and (flags.get("-fitc") or flags.get("--kv-unified-per-slot"))
        if (chosen := flags.get(name)) and chosen.source == ONEBIT and not is_asked:
            yield setting
    if facts.stack.settings.park_ram is None:
        yield "park_ram"


def _unplanned_devices(facts: Facts, flags: Flags) -> list[Notice]:
    """A --device that is passed through stays as it is, even where it names what the plan cannot count on."""
    known = {"", "none", *(each.id.lower() for each in facts.accelerators)}
    unknown = [name for name in flags.text("--device").split(",") if name.lower() not in known]
    if not unknown:
        return []
    message = f"--device names {', '.join(unknown)}, which is no {facts.device.name} GPU here, and is not in the sums."
    return [Notice("unknown-device", message, "Leave out that flag, and choose GPUs with --gpu.")]


def _placement(estimator: Estimator, flags: Flags) -> Placement:
    facts = estimator.facts
    is_free = facts.may_choose_gpus and not facts.stack.settings.rpc and not picks_devices_by_position(flags)
    return replace(
        estimator.placement,
        by_engine=placed_by_engine(flags, facts.accelerators),
        gpu_choices=tuple(each.address for each in facts.accelerators if is_free and not each.integrated),
    )


def _limits(facts: Facts, flags: Flags, context: kv_cache.ContextParams) -> tuple[Limits, int | None]:
    """Also gives the training context, if the engine will cut each slot's share down to it."""
    total = context.cells * context.streams
    most_per_slot = flags.number("--kv-unified-per-slot", total)
    share = min(total // context.slots, most_per_slot)
    training = _training_context(facts, flags)
    limits = Limits(
        slots=context.slots,
        ctx_size=total,
        ctx_per_slot=min(share, training or share),
        longest_context=min(context.cells, most_per_slot, training or total),
        kv_unified=context.kv_unified,
        batch_size=flags.number("-b", DEFAULT_BATCH),
        ubatch_size=context.ubatch,
        default_output=max(flags.number("-n", 0), 0) or None,
    )
    return limits, training if training and share > kv_cache.padded(training) else None


def _training_context(facts: Facts, flags: Flags) -> int | None:
    """The training context, at which the engine caps a slot, as an override or YaRN changes it."""
    model = facts.model
    overridden = re.search(r"\.context_length=int:(\d{1,10})", flags.text("--override-kv"))
    training = int(overridden[1]) if overridden else model.training_context
    scale = flags.real("--rope-scale") or 1 / (flags.real("--rope-freq-scale") or 1)
    if scale == 1 or flags.text("--rope-scaling", str(model.get("rope.scaling.type"))) != "yarn":
        return training
    original = flags.number("--yarn-orig-ctx", 0) or model.number("rope.scaling.original_context_length")
    return int(min((original or training or 0) * scale, 2**31))


def _check_context(context: kv_cache.ContextParams) -> None:
    if context.total >= 2**31:
        raise UsageError(
            f"A context of {context.total} tokens is more than the engine can count.", "Ask for less."
        )
    if not context.flash_attention and context.type_v not in ("f16", "bf16", "f32"):
        raise UsageError(
            f"A {context.type_v} V cache needs flash attention.", "Use --flash-attn on, or --cache-type f16."
        )


def _check_system_config(facts: Facts, flags: Flags) -> None:
    """A flag beats the file, unless the engine adds the two up. The rest would apply unseen by the rules."""
    flag_table = facts.engine.flag_table or BUILT_IN
    stated = {"--host", "--port", *(each.key for each in flags if each.key not in JOINED)}
    for key, path in facts.system_config.items():
        spec = (
            flag_table.find(f"--{key}") or flag_table.find(f"-{key}") or flag_table.for_variable(key.upper())
        )
        if spec and lookup(spec.names[0], flag_table)[0] not in stated:
            raise RefusedError(
                f"{path} sets {key}, which the engine would apply behind the plan's back.",
                "Take it out of that file. The engine's settings go under `args`, in a profile or config.yaml.",
            )


def _cautions(facts: Facts, flags: Flags, capped_at: int | None) -> Iterator[Notice]:
    model = facts.model
    if model.architecture not in architectures.KNOWN:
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
    image = vision.tokens_in_one_ubatch(facts.projector, flags) if facts.projector else 0
    if min(image, DEFAULT_BATCH) > (ubatch := context_of(flags).ubatch):
        message = f"An image of {image} tokens must fit one micro-batch of {ubatch}: the engine shrinks it, or aborts."
        yield Notice(
            "image-over-ubatch", message, f"Use --ubatch-size {kv_cache.padded(image)}, or --mmproj none."
        )
    if facts.accelerators and len(given_shares(flags)) > len(facts.accelerators):
        message = f"-ts has more shares than the {len(facts.accelerators)} device(s) in use, and the rest are ignored."
        yield Notice("unused-shares", message, "See the GPUs with `onebit doctor`.")
    if facts.accelerators and flags.text("-ngl") == "0":
        yield Notice(
            "no-gpu-layers", "With 0 GPU layers, the model runs on the CPU.", "Leave out --gpu-layers."
        )
    if flags.is_on("--context-shift"):
        yield Notice("context-shift", "With --context-shift, long replies lose the start of their prompt.")
