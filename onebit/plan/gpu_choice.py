"""Which of the GPUs that an engine sees a plan may use."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from onebit.config.devices import DeviceProfile
from onebit.errors import NotNowError, UsageError
from onebit.plan.pools import Accelerator

_FAST_INTEGRATED_CHIPS = ("gfx1151",)


class GpuNotUpError(NotNowError):
    """At boot, the driver may still be loading."""


@dataclass(frozen=True)
class Candidates:
    gpus: tuple[Accelerator, ...] = ()
    may_choose: bool = False
    """Whether the planner chooses among them. Otherwise it uses them all."""
    others: tuple[Accelerator, ...] = ()
    """Cards that are left out, and that `--gpu all` would add."""

    @property
    def first_choice(self) -> tuple[Accelerator, ...]:
        """The GPUs that the user chose, or else the best."""
        return self.gpus[:1] if self.may_choose else self.gpus


def candidates(
    found: Sequence[Accelerator],
    profile: DeviceProfile,
    wanted: str | None,
    *,
    device_ids: Sequence[str],
    by_position: bool,
    most: int | None,
) -> Candidates:
    """`found` is best first, and `wanted` is --gpu. The keywords say what the user's flags for the engine ask for.

    Those may name `device_ids`. Or they pick GPUs `by_position` in the engine's list, and reach `most` of them.
    """
    cards = [each for each in found if not each.integrated] or [found[0]]
    by_id = {each.id.lower(): each for each in found}
    named = [by_id[name] for name in dict.fromkeys(map(str.lower, device_ids)) if name in by_id]
    if not named and wanted and wanted.lower() != "all":
        parts = [part.strip() for part in wanted.split(",") if part.strip()]
        named = list(dict.fromkeys(pick(found, part) for part in parts))
    if named:
        return Candidates(tuple(named), others=tuple(each for each in cards if each not in named))
    if by_position:
        return Candidates(tuple(sorted(cards, key=_number)[:most]), may_choose=not wanted)
    if wanted:
        return Candidates(tuple(cards))
    companions = [each for each in cards[1:] if _can_split_model(cards[0], each, profile)]
    fast = [
        each for each in found if each not in cards and each.gpu and each.gpu.gfx in _FAST_INTEGRATED_CHIPS
    ]
    others = tuple(each for each in cards[1:] if each not in companions and profile.name != "hrx")
    return Candidates((cards[0], *companions, *fast), may_choose=True, others=others)


def _number(device: Accelerator) -> int:
    return int(re.sub(r"\D", "", device.id) or 0)


def _can_split_model(first: Accelerator, other: Accelerator, profile: DeviceProfile) -> bool:
    """Vulkan runs on any GPU. A HIP engine may have kernels for one chip only, and HRX is known only on one GPU."""
    if profile.name == "hrx" or not other.capacity:
        return False
    return "kfd" not in profile.nodes or bool(first.gpu and other.gpu and first.gpu.gfx == other.gpu.gfx)


def pick(found: Sequence[Accelerator], wanted: str) -> Accelerator:
    """By the engine's name or number for it, its PCI address, or part of its name."""
    text = wanted.lower()
    is_number = len(text) == 1 and text.isdecimal()

    def names(each: Accelerator) -> str:
        return f"{each.description} {each.gpu.name if each.gpu else ''} {each.gpu.gfx if each.gpu else ''}".lower()

    if is_number:
        exact = [each for each in found if _number(each) == int(text)]
    else:
        exact = [each for each in found if text == each.id.lower() or each.address in (text, f"0000:{text}")]
    matches = exact or [each for each in found if text in names(each) and not is_number]
    if not exact and len(matches) > 1:
        # The GPU in a Ryzen is named after the CPU, whose number can be a card's too.
        matches = [each for each in matches if not each.integrated] or matches
    if len(matches) == 1:
        return matches[0]
    choices = "; ".join(f"{each.description} ({each.address})" for each in matches or found)
    if matches:
        raise UsageError(f"--gpu {wanted} could mean several GPUs.", f"Give the address of one: {choices}.")
    raise GpuNotUpError(f"No GPU here matches --gpu {wanted}.", f"There are: {choices}.")
