"""The files that a set of settings chooses: the model, its draft and its projector."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from onebit.config.listings import listing
from onebit.config.schema import Settings
from onebit.config.types import ignores_draft
from onebit.errors import UsageError
from onebit.models import folders, library, names, ollama
from onebit.models.facts import TAKES_A_PROJECTOR, ModelFacts, read_model
from onebit.models.library import LibraryEntry, describe
from onebit.models.modelfile import Modelfile, read_modelfile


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
    chat_models = [e.outline for e in nearby if e.outline and e.role in TAKES_A_PROJECTOR]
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


@dataclass(frozen=True)
class Chosen:
    name: str
    model: ModelFacts
    draft: ModelFacts | None = None
    projector: ModelFacts | None = None
    cautions: tuple[tuple[str, str, str], ...] = ()
    """The id, message and hint of each warning for the plan."""
    modelfile: Modelfile | None = None


Chooser = Callable[[Settings], Chosen]
ReadAbsent = Callable[[str, bool], Chosen]
"""Reads a model that is not on this machine, and its projector if the second argument asks for that."""


def choose_models(settings: Settings, read_absent: ReadAbsent | None = None) -> Chosen:
    """Without `read_absent`, a repository's file that is not here raises `NotDownloadedError`."""

    def read(reference: str, *, companion: bool) -> Chosen:
        wants_projector = settings.mmproj is None and not companion
        try:
            name, path = library.locate(reference, settings.model_dirs, companion=companion)
        except library.NotDownloadedError as error:
            if read_absent is None:
                raise
            return read_absent(error.wanted, wants_projector)
        return _local(name, path, wants_projector=wants_projector)

    def read_companion(reference: str | None) -> Chosen | None:
        return None if reference in (None, "none") else read(str(reference), companion=True)

    if reference := settings.model or settings.default_model:
        main = read(reference, companion=False)
    else:
        only = library.only_model(settings.model_dirs)
        main = _local(only.name, only.path, wants_projector=settings.mmproj is None)
    draft = None if ignores_draft(settings.spec) else read_companion(settings.draft)
    projector = read_companion(settings.mmproj)
    return Chosen(
        main.name,
        main.model,
        draft.model if draft else None,
        projector.model if projector else main.projector,
        main.cautions + (draft.cautions if draft else ()) + (projector.cautions if projector else ()),
        main.modelfile,
    )


def absent_models(settings: Settings) -> list[str]:
    """What `onebit pull` must get before these settings can be served."""
    absent = []

    def note(wanted: str, _: bool) -> Chosen:
        absent.append(wanted)
        return Chosen(wanted, ModelFacts((), {}, ()))

    try:
        choose_models(settings, note)
    except library.NoModelError as error:
        return [error.wanted]
    return absent


def _local(name: str, path: Path, *, wants_projector: bool) -> Chosen:
    model = read_model(path)
    wants_projector = wants_projector and model.role in TAKES_A_PROJECTOR
    by_blob = ollama.with_blob(path)
    by_name = ollama.named(name) if by_blob else None
    in_ollama = by_name or by_blob
    if in_ollama is None:
        return Chosen(name, model, projector=find_projector(model) if wants_projector else None)
    projector = in_ollama.layers.get("projector") if wants_projector else None
    modelfile = read_modelfile(name, by_name.layers) if by_name else None
    return Chosen(name, model, projector=read_model(projector) if projector else None, modelfile=modelfile)
