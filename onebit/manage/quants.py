"""The quants of a repository, each planned for this machine, and the one to take."""

import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from onebit.config.layers import ONEBIT, Stack
from onebit.config.listings import shared_listings
from onebit.config.values import show_bytes
from onebit.engines.llama.gather import plan_from_headers
from onebit.errors import RefusedError, UsageError
from onebit.models import names
from onebit.models.chosen import Chosen
from onebit.models.facts import SERVABLE, TAKES_A_PROJECTOR
from onebit.models.gguf import ModelFileError
from onebit.models.hub import HubRepository, IncompleteError
from onebit.plan.purposes import AGENT_CONTEXT
from onebit.plan.values import Plan

_READERS = 6
_USUAL_QUANTS = ("Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL")


@dataclass(frozen=True)
class Quant:
    reference: str
    """What `onebit pull` and `onebit serve` take."""
    file: str
    size_bytes: int | None = None
    fits: bool | None = None
    """None where the file cannot be planned at all."""
    placement: str | None = None
    ram_share: float = 0.0
    """Of the weights that each new token reads, the share that the CPU reads from RAM."""
    ctx_per_slot: int | None = None
    problem: str | None = None
    downloaded: bool = False
    recommended: bool = False
    integrated: bool = False
    speculation: str | None = None

    @property
    def label(self) -> str:
        return self.reference.partition(":")[2]


def read_from(repository: HubRepository, first: str, wants_projector: bool) -> Chosen:
    """One model of a repository, with the projector that a pull would bring."""
    model = repository.read_model(first)
    takes_projector = wants_projector and model.role in TAKES_A_PROJECTOR
    beside = names.projector_for(first, repository.files) if takes_projector else None
    projector = repository.read_model(beside) if beside else None
    name = names.library_name(repository.name, first, repository.files)
    size = show_bytes(model.size + (projector.size if projector else 0))
    caution = (
        "not-downloaded",
        f"{name} is not on this machine. It was planned from its headers on the hub.",
        f"`onebit pull {shlex.quote(name)}` downloads its {size}.",
    )
    return Chosen(name, model, None, projector, (caution,))


def _plan(stack: Stack, chosen: Chosen) -> Plan:
    checked = stack.over(ONEBIT, memory_check=True, spec="auto")
    return plan_from_headers(checked, chosen.name, chosen.model, chosen.projector)


def misfit(stack: Stack, repository: HubRepository, first: str) -> RefusedError | None:
    """Why a model that is about to be pulled could not be served here, with the ways out."""
    chosen = read_from(repository, first, wants_projector=True)
    try:
        if chosen.model.role in SERVABLE:
            _plan(stack, chosen)
    except RefusedError as error:
        return error
    return None


def survey(stack: Stack, repository: HubRepository) -> list[Quant]:
    """Smallest first."""
    if not (firsts := names.models_among(repository.files)):
        raise names.no_gguf(repository.name)

    def read(first: str) -> Chosen | UsageError:
        try:
            return read_from(repository, first, wants_projector=stack.settings.mmproj is None)
        except (ModelFileError, IncompleteError) as error:
            return error

    # The first is read alone, so that the others can step over the vocabulary that they share with it.
    headers = [read(firsts[0])]
    with ThreadPoolExecutor(_READERS) as pool:
        headers += pool.map(read, firsts[1:])
    with shared_listings():
        quants = [_judge_file(stack, repository, *each) for each in zip(firsts, headers, strict=True)]
    best = recommend(quants)
    quants = [replace(each, recommended=each is best) for each in quants]
    return sorted(quants, key=lambda each: (each.size_bytes is None, each.size_bytes or 0))


def _judge_file(stack: Stack, repository: HubRepository, first: str, read: Chosen | UsageError) -> Quant:
    reference = names.library_name(repository.name, first, repository.files)
    quant = Quant(reference, first, downloaded=repository.has_downloaded(first))
    if isinstance(read, UsageError):
        return replace(quant, problem=read.message)
    return judge(stack, quant, read)


def judge(stack: Stack, quant: Quant, read: Chosen) -> Quant:
    """Fills in how it would run on this machine."""
    quant = replace(quant, size_bytes=read.model.size)
    if read.model.role not in SERVABLE:
        return replace(quant, problem=f"It is {read.model.role_in_words}.")
    try:
        plan = _plan(stack, read)
    except RefusedError as error:
        return replace(quant, fits=False, problem=error.message)
    if unknown := [each.description for each in plan.accelerators if each.capacity is None]:
        return replace(quant, problem=f"The memory of {unknown[0]} is unknown.")
    assert plan.placement
    return replace(
        quant,
        fits=True,
        placement=plan.placement.summary,
        ram_share=plan.placement.ram_share,
        integrated=plan.placement.integrated,
        ctx_per_slot=plan.limits.ctx_per_slot,
        speculation=plan.speculation,
    )


def recommend(quants: Sequence[Quant]) -> Quant | None:
    """The one to take. docs/models.md gives the order of the preferences in words."""
    fitting = [each for each in quants if each.fits]
    longest = max((each.ctx_per_slot or 0 for each in fitting), default=0)

    def merit(each: Quant) -> tuple[object, ...]:
        bits, context, size = names.bits_in(each.file) or 4, each.ctx_per_slot or 0, each.size_bytes or 0
        on_gpu = each.ram_share == 0
        return (
            bits >= 3,
            context >= min(AGENT_CONTEXT, longest),
            bits >= 4,
            bits <= 8,
            on_gpu,
            context,
            # Weights that the CPU reads cost speed by the byte, so there a usual 4-bit quant beats a larger one.
            not on_gpu and names.quant_in(each.file) in _USUAL_QUANTS,
            size if on_gpu or bits < 4 else -size,
        )

    return max(fitting, key=merit, default=None)
