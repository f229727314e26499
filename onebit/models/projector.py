"""Which projector, if any, belongs to a model."""

import re
from pathlib import Path

from onebit.config.listings import listing
from onebit.errors import UsageError
from onebit.models import folders, names
from onebit.models.facts import ModelFacts
from onebit.models.library import LibraryEntry, describe


def output_width(projector: ModelFacts) -> int | None:
    widths = (projector.metadata.get(f"clip.{kind}.projection_dim") for kind in ("vision", "audio"))
    return next((width for width in widths if isinstance(width, int) and width), None)


def _labels(model: ModelFacts) -> set[str]:
    """The file's name and the name in its header, without quant, role and punctuation."""
    stem = names.stem(model.path.name).lower().replace((names.quant_in(model.path.name) or "").lower(), "")
    texts = (stem, str(model.metadata.get("general.name", "")).lower())
    return {re.sub(r"mmproj|model|gguf|[^a-z0-9]", "", text) for text in texts} - {""}


def _same_model(one: ModelFacts, other: ModelFacts) -> bool:
    """Two quants of one model share a label, or both have none, like `model-Q8_0.gguf`."""
    return bool(_labels(one) & _labels(other)) or _labels(one) == _labels(other)


def _fits(projector: ModelFacts, model: ModelFacts) -> bool:
    return output_width(projector) in (None, model.number("embedding_length"))


@listing
def _beside_projectors(folder: Path) -> list[LibraryEntry]:
    """Every model and projector in a folder; or nothing, when no name there suggests a projector."""
    # A hub repository keeps one projector for all the quants in its subfolders.
    places = [folder, folder.parent] if folder.parent.parent.name == "snapshots" else [folder]
    paths = [path for place in places for path in place.glob("[!.]*.[gG][gG][uU][fF]")]
    if not any("proj" in path.name.lower() for path in paths):
        return []
    return describe((path.name, path) for path in folders.one_per_model(paths))


def find_projector(model: ModelFacts) -> ModelFacts | None:
    """A projector in the model's folder that has its width and its name, or that can belong to no other."""
    nearby = _beside_projectors(model.path.parent)
    projectors = [
        e.outline for e in nearby if e.outline and e.role == "projector" and _fits(e.outline, model)
    ]
    chat_models = [e.outline for e in nearby if e.outline and e.role == "chat"]
    others = [each for each in chat_models if not _same_model(each, model)]

    if named := [each for each in projectors if _labels(each) & _labels(model)]:
        candidates, rivals = named, []
    else:
        candidates = [
            each for each in projectors if not any(_labels(each) & _labels(other) for other in others)
        ]
        rivals = [other for other in others if any(_fits(each, other) for each in candidates)]
    if not candidates:
        return None
    # One projector is often published in several precisions, and the smallest does as well as any.
    if not rivals and len({frozenset(_labels(each)) for each in candidates}) == 1:
        return min(candidates, key=lambda each: (each.size, each.quant != "F16"))
    doubt = f" It could also belong to {', '.join(each.path.name for each in rivals)}." if rivals else ""
    raise UsageError(
        f"onebit cannot tell which projector, if any, belongs to {model.path.name}.{doubt}",
        f"Give --mmproj none, or --mmproj with one of {', '.join(str(each.path) for each in candidates)}.",
    )
