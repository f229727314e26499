"""Whether a draft belongs to a model. The engine aborts on most mismatches, so they are refused first."""

from onebit.errors import RefusedError, UsageError
from onebit.models.facts import GEMMA4_ASSISTANT, ModelFacts

# draft-dflash runs the whole DFlash family: the engine tells its members apart by the draft's head.
ENGINE_TYPES = {
    "draft": "draft-simple",
    "mtp": "draft-mtp",
    **dict.fromkeys(("dflash", "dflash2", "dspark", "lilicorr"), "draft-dflash"),
    "eagle": "draft-eagle3",
    "ngram": "ngram-simple",
    "ngram-mod": "ngram-mod",
}
_VOCABULARY_SLACK = 128


def check_pair(model: ModelFacts, draft: ModelFacts, engine_type: str) -> str:
    """Refuse a draft that the engine could not run as this type for this model. Returns the kind that it runs as."""
    kind = _kind_as(draft, engine_type)
    problem = _vocabulary_mismatch(model, draft) if kind == "draft" else _shape_mismatch(model, draft, kind)
    if problem:
        raise RefusedError(
            f"{draft.path.name} is not a draft for {model.path.name}: {problem}.",
            "Use a draft that was made for this model, or --spec ngram, which needs none.",
        )
    return kind


def _kind_as(draft: ModelFacts, engine_type: str) -> str:
    if draft.role not in ("chat", "draft"):
        raise UsageError(f"{draft.path.name} is {draft.role_in_words}, not a draft.", "Name another draft.")
    kind = draft.draft_kind
    # A whole model with an MTP head can also draft in the plain way.
    if engine_type == ENGINE_TYPES["draft"] and draft.role == "chat":
        return "draft"
    asked = next((name for name, each in ENGINE_TYPES.items() if each == engine_type), None)
    asked = asked or engine_type.removeprefix("draft-")
    # A type that onebit does not know is a fork's, and is left to that fork.
    if asked in ENGINE_TYPES and asked != kind and engine_type != ENGINE_TYPES[kind]:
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
    (span, digest), (draft_span, draft_digest) = (
        str(each.metadata.get("vocabulary.digest", ":")).split(":", 1) for each in (model, draft)
    )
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
    if 0 < model.layers < draft.number("target_layers"):
        return f"it reads layer {draft.number('target_layers')}, and the model has {model.layers}"
    return None if kind == "eagle" else _vocabulary_mismatch(model, draft)
