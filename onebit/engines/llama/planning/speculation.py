"""The flags for speculative decoding: a draft model or a model's own head, an n-gram lookup, or both."""

import re
from collections.abc import Iterator

from onebit.config.devices import When
from onebit.config.layers import ONEBIT, Source, derived
from onebit.config.types import NGRAM_KINDS
from onebit.engines.llama.planning.facts import Facts
from onebit.engines.llama.planning.flags import Flag, Flags, flag
from onebit.engines.llama.planning.request import requested_flags
from onebit.errors import RefusedError, UsageError
from onebit.models.facts import GEMMA4_ASSISTANT, ModelFacts
from onebit.plan.values import Notice, Plan

# draft-dflash runs the whole DFlash family: the engine tells its members apart by the draft's head.
_SPEC_TYPES = {
    "draft": "draft-simple",
    "mtp": "draft-mtp",
    **dict.fromkeys(("dflash", "dflash2", "dspark", "lilicorr"), "draft-dflash"),
    "eagle": "draft-eagle3",
    "ngram": "ngram-simple",
    "ngram-mod": "ngram-mod",
}
_VOCABULARY_SLACK = 128
_DRAFT_MAX = {"draft": 8, "mtp": 2, "eagle": 3}
_DEFAULT_BLOCK = 16
_NGRAM_LOOKUP = 12
_NGRAM_WIDTH_FLAGS = {"ngram-simple": "--spec-ngram-simple-size-m", "ngram-mod": "--spec-ngram-mod-n-max"}


def add_speculation(facts: Facts, flags: Flags) -> None:
    chosen = _chosen_types(facts, flags)
    flags.remove("--spec-type")
    flags.remove("--spec-default")
    if chosen:
        flags.set(chosen)
    if chosen and facts.engine.has_patch_for("--spec-adaptive"):
        flags.default(flag("--spec-adaptive", None, ONEBIT, "Drafting rests while it does not pay."))
    types = chosen.value.split(",") if chosen else []
    if chosen and (drafting := [each for each in types if each.startswith("draft-")]):
        _add_draft(facts, flags, drafting[-1], chosen.source)
        return
    _size_ngrams(flags, types)
    unused = ("--spec-draft-",) if chosen else ("--spec-draft-", "--spec-synth-")
    for key in [each.key for each in flags if each.key.startswith(unused)]:
        flags.remove(key)


def _can_use_own_head(facts: Facts) -> bool:
    is_faulty = any(rule.when == When(speculation=("draft-mtp",)) for rule in facts.rules)
    return (
        facts.model.can_draft_for_itself
        and facts.engine.accepts("--spec-type", "draft-mtp")
        and not is_faulty
    )


def may_default_to_mtp(facts: Facts, plain: Plan) -> bool:
    """Only on this machine's GPUs, and on an engine that stops drafting when that does not pay."""
    settings = facts.stack.settings
    is_on_gpu = plain.placement and plain.placement.gpus and not settings.rpc
    if not (is_on_gpu and plain.mode == "chat" and settings.spec == "auto" and _can_use_own_head(facts)):
        return False
    passed = requested_flags(facts.stack, facts.engine.flag_table).get("--spec-type")
    return facts.engine.has_patch_for("--spec-adaptive") and not passed


def speculation_notices(facts: Facts, flags: Flags, has_state: bool) -> Iterator[Notice]:
    """`has_state` is said of a hybrid or recurrent model."""
    rolls_back = has_state and re.search("draft-(?!simple)", flags.text("--spec-type"))
    if rolls_back and flags.number("-np", 1) > 1 and not facts.engine.has_patch_for("--spec-adaptive"):
        yield Notice(
            "draft-rollback",
            "Without onebit's patches, llama.cpp can take a hybrid model's rejected draft back from another "
            "slot's state, which corrupts answers or aborts the engine. This engine may have that fault.",
            "Use the engine of `onebit build`, --parallel 1, or --spec none.",
        )
    chosen = "spec" in facts.stack.given or "draft-" in flags.text("--spec-type")
    if _can_use_own_head(facts) and not chosen:
        yield Notice(
            "unused-mtp-head",
            "This model has an MTP head, which can speed up its answers, and the head is not used.",
            "Add --spec mtp, or let `onebit tune` measure it. --spec none silences this.",
        )


def _chosen_types(facts: Facts, flags: Flags) -> Flag | None:
    """A passed-through --spec-type adds to --spec, except that its draft type replaces that of --spec."""
    stack, passed = facts.stack, flags.get("--spec-type")
    types = passed.value.split(",") if passed else []
    if "none" in types or (not passed and stack.settings.spec == "none"):
        return None
    if flags.get("--spec-default"):
        types.append("ngram-mod")

    asked = [word for word in stack.settings.spec.split(",") if word not in ("auto", "none")]
    kinds = list(asked)
    if facts.draft and all(kind in NGRAM_KINDS for kind in asked):
        kinds.insert(0, facts.draft.draft_kind)
    if any(each.startswith("draft-") for each in types):
        kinds = [kind for kind in kinds if kind in NGRAM_KINDS]
    joined = ",".join(dict.fromkeys([*(_SPEC_TYPES[kind] for kind in kinds), *types]))
    if not joined:
        return None
    if passed:
        return flag("--spec-type", joined, passed.source, passed.why)
    if kinds and not asked:
        return flag(
            "--spec-type", joined, derived("draft file"), f"The draft file is of the kind {kinds[0]}."
        )
    named = " and ".join(kinds or types)
    return flag("--spec-type", joined, stack.source("spec"), f"Speculation of the kind {named}.")


def _add_draft(facts: Facts, flags: Flags, spec_type: str, source: Source) -> None:
    draft = facts.draft
    if draft:
        kind = _check_draft(facts.model, draft, spec_type)
        flags.set(flag("-md", draft.path, facts.stack.source("draft"), "The draft model."))
        why = "The draft runs with its target."
        flags.default(flag("--spec-draft-ngl", 99 if facts.accelerators else 0, ONEBIT, why))
    elif spec_type == _SPEC_TYPES["mtp"] and facts.model.has_mtp_head:
        kind = "mtp"
    else:
        raise UsageError(
            f"Speculation of the kind {spec_type} (from {source}) needs a draft model.",
            "Give --draft FILE, or --spec none. `onebit pull REPO --draft` fetches a repository's draft.",
        )
    if kind in _DRAFT_MAX:
        why = f"A safe width for the kind {kind}."
        flags.default(flag("--spec-draft-n-max", _DRAFT_MAX[kind], ONEBIT, why))
    elif draft:
        _size_block(flags, draft)
    if facts.engine.accepts("--spec-draft-sampling") and not flags.real("--spec-draft-p-min"):
        why = "Lets sampled requests speculate too, with the distribution of their output unchanged."
        flags.default(flag("--spec-draft-sampling", "probabilistic", ONEBIT, why))


def _size_block(flags: Flags, draft: ModelFacts) -> None:
    """A DFlash draft fills a block at each step. The block's first place is a guess only in DSpark."""
    block = draft.number("block_size") or _DEFAULT_BLOCK
    if draft.draft_kind == "dspark" and draft.get("sample_from_anchor") is not False:
        widest, why = block, "The draft's block size."
    else:
        widest, why = block - 1, "One less than the draft's block size."
    flags.default(flag("--spec-draft-n-max", widest, derived("draft file"), why))
    if flags.number("--spec-draft-n-max", 0) > widest:
        raise UsageError(
            f"This draft yields at most {widest} tokens at a step, not {flags.text('--spec-draft-n-max')}.",
            f"Use --draft-max {widest} or less.",
        )


def _size_ngrams(flags: Flags, types: list[str]) -> None:
    """With no draft model, --draft-max is the width of the n-gram drafts, which have flags of their own."""
    asked = flags.get("--spec-draft-n-max")
    for spec_type, width_flag in _NGRAM_WIDTH_FLAGS.items():
        if asked and spec_type in types:
            flags.default(flag(width_flag, asked.value, asked.source, asked.why))
    width = flags.number("--spec-ngram-simple-size-m", 0)
    if "ngram-simple" in types and 0 < width < _NGRAM_LOOKUP:
        why = (
            f"The engine drops any draft shorter than its lookup, which is {_NGRAM_LOOKUP} tokens by default."
        )
        flags.default(flag("--spec-ngram-simple-size-n", width, ONEBIT, why))


def _check_draft(model: ModelFacts, draft: ModelFacts, spec_type: str) -> str:
    """Gives the kind that the draft runs as. One that does not suit the model is refused: the engine would abort."""
    kind = _kind_as(draft, spec_type)
    problem = _vocabulary_mismatch(model, draft) if kind == "draft" else _shape_mismatch(model, draft, kind)
    if problem:
        raise RefusedError(
            f"{draft.path.name} is not a draft for {model.path.name}: {problem}.",
            "Use a draft that was made for this model, or --spec ngram, which needs none.",
        )
    return kind


def _kind_as(draft: ModelFacts, spec_type: str) -> str:
    if draft.role not in ("chat", "draft"):
        raise UsageError(f"{draft.path.name} is {draft.role_in_words}, not a draft.", "Name another draft.")
    kind = draft.draft_kind
    # A whole model with an MTP head can also draft in the plain way.
    if spec_type == _SPEC_TYPES["draft"] and draft.role == "chat":
        return "draft"
    asked = next((name for name, each in _SPEC_TYPES.items() if each == spec_type), None)
    asked = asked or spec_type.removeprefix("draft-")
    # A type that onebit does not know is a fork's, and is left to that fork.
    if asked in _SPEC_TYPES and asked != kind and spec_type != _SPEC_TYPES[kind]:
        raise UsageError(
            f"{draft.path.name} is of the kind {kind}, not {asked}.",
            "Leave out --spec, or name another draft.",
        )
    return kind


def _vocabulary_mismatch(model: ModelFacts, draft: ModelFacts) -> str | None:
    ours, theirs = model.vocabulary_size, draft.vocabulary_size
    if not (ours and theirs):
        return None
    if abs(ours - theirs) > _VOCABULARY_SLACK:
        return f"its vocabulary has {theirs} tokens and the model's {ours}"
    span, digest = str(model.metadata.get("vocabulary.digest", ":")).split(":", 1)
    draft_span, draft_digest = str(draft.metadata.get("vocabulary.digest", ":")).split(":", 1)
    return "their vocabularies differ" if span == draft_span and digest != draft_digest else None


def _output_width(model: ModelFacts) -> int:
    return model.number("embedding_length_out") or model.number("embedding_length")


def _shape_mismatch(model: ModelFacts, draft: ModelFacts, kind: str) -> str | None:
    """These drafts read the target's hidden states, so they must have been trained on its shape."""
    if draft.architecture == GEMMA4_ASSISTANT and model.architecture != "gemma4":
        return f"it reads the KV cache of a gemma4 model, and this one is {model.architecture}"
    if kind == "mtp":
        expected, actual = _output_width(draft), _output_width(model)
    else:
        own = 0 if kind == "eagle" else draft.number("embedding_length")
        expected, actual = draft.number("target_hidden_size") or own, model.number("embedding_length")
    if expected and actual and expected != actual:
        return f"it expects a hidden size of {expected}, and the model's is {actual}"
    if model.layers and draft.number("target_layers") > model.layers:
        return f"it reads layer {draft.number('target_layers')}, and the model has {model.layers}"
    return None if kind == "eagle" else _vocabulary_mismatch(model, draft)
