"""The flags for speculative decoding, worked out from the draft file."""

from onebit.errors import RefusedError, UsageError
from onebit.models.facts import ModelFacts
from onebit.planning.facts import Facts
from onebit.planning.flags import Flags, flag

# draft-dflash runs both generations: the engine tells them apart by the draft's head.
_TYPES = {
    "draft": "draft-simple",
    "mtp": "draft-mtp",
    "dflash": "draft-dflash",
    "dflash2": "draft-dflash",
    "eagle": "draft-eagle3",
    "ngram": "ngram-simple",
}
_WIDTHS = {"draft": 8, "mtp": 2, "eagle": 3}
_DEFAULT_BLOCK = 16
_NGRAM_LOOKUP = 12
_VOCABULARY_SLACK = 128
_OTHER_DRAFT = "Use a draft that was made for this model, or --spec ngram, which needs none."


def add_speculation(facts: Facts, flags: Flags) -> None:
    settings, source = facts.stack.settings, facts.stack.source("spec")
    draft, passed = facts.draft, flags.get("--spec-type")
    if (passed.value if passed else settings.spec) == "none" or not (
        draft or passed or settings.spec != "auto"
    ):
        _drop_draft_flags(flags)
        flags.remove("--spec-type")
        return
    kind = settings.spec if settings.spec != "auto" else draft.draft_kind if draft else "ngram"
    if not passed:
        told = settings.spec == "auto"
        why = f"The draft file is of the kind {kind}." if told else f"Speculation of the kind {kind}."
        flags.set(flag("--spec-type", _TYPES[kind], "draft file" if told else source, why))
    types = flags.text("--spec-type")
    if "draft-" not in types:
        if types == _TYPES["ngram"]:
            _size_ngrams(flags)
        _drop_draft_flags(flags)
        return
    if passed:
        kind = draft.draft_kind if draft else "mtp"

    if draft:
        _check_pair(facts.model, draft, kind)
        flags.set(flag("-md", draft.path, facts.stack.source("draft"), "The draft model."))
        local = [each.id for each in facts.accelerators if not each.worker] or [
            e.id for e in facts.accelerators
        ]
        flags.default(
            flag(
                "--spec-draft-device", ",".join(local) or "none", "onebit", "The draft runs with its target."
            )
        )
        flags.default(
            flag("--spec-draft-ngl", 99 if local else 0, "onebit", "The draft runs with its target.")
        )
    elif not (kind == "mtp" and "draft-mtp" in types and facts.model.has_mtp_head):
        raise UsageError(
            f"Speculation of the kind {types} (from {passed.source if passed else source}) needs a draft model.",
            "Give --draft FILE, or --spec none.",
        )
    _set_width(flags, draft, kind)
    if facts.engine.accepts("--spec-draft-sampling") and not flags.real("--spec-draft-p-min"):
        why = "Lets sampled requests speculate too, with the distribution of their output unchanged."
        flags.default(flag("--spec-draft-sampling", "probabilistic", "onebit", why))


def _size_ngrams(flags: Flags) -> None:
    if asked := flags.get("--spec-draft-n-max"):
        flags.default(flag("--spec-ngram-simple-size-m", asked.value, asked.source, asked.why))
    width = flags.text("--spec-ngram-simple-size-m")
    if width.isdecimal() and 0 < int(width) < _NGRAM_LOOKUP:
        why = (
            f"The engine drops any draft shorter than its lookup, which is {_NGRAM_LOOKUP} tokens by default."
        )
        flags.default(flag("--spec-ngram-simple-size-n", width, "onebit", why))


def _drop_draft_flags(flags: Flags) -> None:
    for key in [each.key for each in flags if each.key.startswith("--spec-draft-")]:
        flags.remove(key)


def _set_width(flags: Flags, draft: ModelFacts | None, kind: str) -> None:
    if not (draft and kind.startswith("dflash")):
        flags.default(
            flag("--spec-draft-n-max", _WIDTHS[kind], "onebit", f"A safe width for the kind {kind}.")
        )
        return
    widest = (draft.number("block_size") or _DEFAULT_BLOCK) - 1
    flags.default(flag("--spec-draft-n-max", widest, "draft file", "One less than the draft's block size."))
    if flags.number("--spec-draft-n-max", 0) > widest:
        raise UsageError(
            f"This draft yields at most {widest} tokens at a step, not {flags.text('--spec-draft-n-max')}.",
            f"Use --draft-max {widest} or less.",
        )


def _check_pair(model: ModelFacts, draft: ModelFacts, kind: str) -> None:
    found = draft.draft_kind
    # A whole model with an MTP head can also draft in the plain way.
    if draft.role == "projector" or (
        _TYPES[kind] != _TYPES[found] and (kind, draft.role) != ("draft", "chat")
    ):
        actual = "a projector" if draft.role == "projector" else f"of the kind {found}"
        raise UsageError(
            f"{draft.path.name} is {actual}, not {kind}.", "Leave out --spec, or name another draft."
        )
    if (
        problem := _vocabulary_mismatch(model, draft)
        if kind == "draft"
        else _shape_mismatch(model, draft, kind)
    ):
        raise RefusedError(
            f"{draft.path.name} is not a draft for {model.path.name}: {problem}.", _OTHER_DRAFT
        )


def _vocabulary_mismatch(model: ModelFacts, draft: ModelFacts) -> str | None:
    ours, theirs = model.vocabulary_size, draft.vocabulary_size
    if not (ours and theirs):
        return None
    if abs(ours - theirs) > _VOCABULARY_SLACK:
        return f"its vocabulary has {theirs} tokens and the model's {ours}"
    (span, digest), (draft_span, draft_digest) = (
        str(each.metadata.get("vocabulary.digest", ":")).split(":", 1) for each in (model, draft)
    )
    return "their vocabularies differ" if span == draft_span and digest != draft_digest else None


def _shape_mismatch(model: ModelFacts, draft: ModelFacts, kind: str) -> str | None:
    """These drafts read the target's hidden states, so they must have been trained on its shape."""
    width = draft.number("target_hidden_size") or (0 if kind == "eagle" else draft.number("embedding_length"))
    if width and model.number("embedding_length") not in (0, width):
        return f"it expects a hidden size of {width}, and the model's is {model.number('embedding_length')}"
    if 0 < model.layers < draft.number("target_layers"):
        return f"it reads layer {draft.number('target_layers')}, and the model has {model.layers}"
    return None if kind == "eagle" else _vocabulary_mismatch(model, draft)
