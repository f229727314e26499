"""The files that a set of settings chooses: the model, its draft and its projector."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from onebit.config.schema import Settings
from onebit.config.types import ignores_draft
from onebit.models import library, ollama
from onebit.models.facts import ModelFacts, read_model
from onebit.models.names import HubReference
from onebit.models.projector import find_projector


@dataclass(frozen=True)
class Chosen:
    name: str
    model: ModelFacts
    draft: ModelFacts | None = None
    projector: ModelFacts | None = None
    cautions: tuple[tuple[str, str, str], ...] = ()
    """The id, message and hint of each warning for the plan."""


Chooser = Callable[[Settings], Chosen]
ReadAbsent = Callable[[HubReference, bool], Chosen]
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
            return read_absent(error.hub_reference, wants_projector)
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
    )


def _local(name: str, path: Path, *, wants_projector: bool) -> Chosen:
    model = read_model(path)
    wants_projector = wants_projector and model.role == "chat"
    by_blob = ollama.with_blob(path)
    by_name = ollama.named(name) if by_blob else None
    in_ollama = by_name or by_blob
    if in_ollama is None:
        return Chosen(name, model, projector=find_projector(model) if wants_projector else None)
    projector = in_ollama.layers.get("projector") if wants_projector else None
    cautions = []
    if by_name and by_name.layers.keys() & {"system", "params", "messages"}:
        message = f"The system prompt and parameters that Ollama keeps for {name} are not applied."
        hint = f"`ollama show --modelfile {name}` lists them. Send them with each request, or make a preset."
        cautions.append(("ollama-modelfile", message, hint))
    return Chosen(
        name, model, projector=read_model(projector) if projector else None, cautions=tuple(cautions)
    )
