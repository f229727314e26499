"""The short list, planned for this machine with no network: which quant of each model, and which model first."""

from dataclasses import dataclass

from onebit.config.layers import Stack
from onebit.config.listings import shared_listings
from onebit.config.values import GIB
from onebit.engines.llama.planning.flags import Flags
from onebit.engines.llama.planning.weights import group_weights
from onebit.errors import UsageError
from onebit.manage.quants import Quant, judge, recommend
from onebit.models import library, names, shortlist
from onebit.models.chosen import Chosen
from onebit.models.names import HubReference
from onebit.models.shortlist import Entry
from onebit.plan.purposes import NEEDED_CONTEXT

_MOST_READ_BY_CPU = 3 * GIB
"""For each token. Two channels of DDR5 deliver this some 20 times a second."""
_MOST_READ_BY_INTEGRATED_GPU = 6 * GIB
"""It has the same memory, but in a Strix Halo twice the channels."""
_SHOWN = ("reference", "size_bytes", "fits", "placement", "ctx_per_slot", "speculation", "downloaded")


@dataclass(frozen=True)
class Offer:
    purpose: str
    entry: Entry
    quant: Quant
    """The one to take, or else the smallest."""
    drawback: str | None

    def to_json(self) -> dict[str, object]:
        quant = self.quant
        return {
            "purpose": self.purpose,
            "name": self.entry.name,
            "quant": quant.label,
            **{key: getattr(quant, key) for key in _SHOWN},
            "sampling": self.entry.sampling,
            "drawback": self.drawback,
        }


def _library_names(stack: Stack) -> set[str]:
    return {each.name.lower() for each in library.scan(stack.settings.model_dirs)}


def _best_quant(stack: Stack, entry: Entry, here: set[str]) -> Quant:
    """One that is already `here` comes first."""
    quants = []
    for label in entry.quants:
        reference, model = str(HubReference(entry.repo, label)), entry.model_outline(label)
        quant = Quant(reference, model.path.name, downloaded=reference.lower() in here)
        chosen = Chosen(entry.name, model, projector=entry.projector_outline())
        quants.append(judge(stack.under(entry.layer), quant, chosen))
    quants = [each for each in quants if each.downloaded] or quants
    if quants[0].fits is None:
        return quants[0]
    return recommend(quants) or min(quants, key=lambda each: each.size_bytes or 0)


def _drawback(purpose: str, entry: Entry, quant: Quant) -> str | None:
    if not quant.fits:
        return "does not fit"
    model = entry.model_outline(quant.label)
    if (quant.ctx_per_slot or 0) < min(NEEDED_CONTEXT[purpose], model.training_context or 0):
        return "short context"
    read = group_weights(model, Flags()).read_per_token
    is_slow = read * quant.ram_share > _MOST_READ_BY_CPU or (
        quant.integrated and read > _MOST_READ_BY_INTEGRATED_GPU
    )
    return "slow" if is_slow else None


@shared_listings()
def offers(stack: Stack) -> dict[str, list[Offer]]:
    """By purpose, with the one to take first."""
    here = _library_names(stack)
    quants = {name: _best_quant(stack, entry, here) for name, entry in shortlist.entries().items()}
    if problem := next((each.problem for each in quants.values() if each.fits is None), None):
        raise UsageError(
            f"onebit cannot tell what fits. {problem}", "Leave out --device, or run `onebit build`."
        )
    found = {}
    for purpose, entries in shortlist.by_purpose().items():
        listed = [
            Offer(purpose, each, quants[each.name], _drawback(purpose, each, quants[each.name]))
            for each in entries
        ]
        found[purpose] = sorted(listed, key=lambda each: (not each.quant.fits, bool(each.drawback)))
    return found


def reference_for(typed: str, stack: Stack) -> HubReference:
    """What to pull for `owner/repo[:quant]` or a short name. A name that is only near is never taken."""
    typed = typed.strip().rstrip("/")
    if reference := names.hub_reference(typed):
        return reference
    if not (listed := shortlist.find(typed)):
        raise UsageError(
            f"{typed[:200]!r} is not in onebit's list of models, and names no repository.",
            f"{shortlist.advice(typed)} Any other model is pulled as OWNER/REPO[:QUANT], from Hugging Face.",
        )
    entry, quant = listed
    with shared_listings():
        if here := library.pulled_as(typed, stack.settings.model_dirs):
            quant = names.quant_in(here[1].name)
        return HubReference(entry.repo, quant or _best_quant(stack, entry, _library_names(stack)).label)
