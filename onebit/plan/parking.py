"""Where a conversation goes when it must leave its slot, and how large it is there."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Parking:
    possible: bool = False
    """Whether the engine can save and restore a slot."""
    memory_bytes: int = 0
    """Host memory for parked conversations. The plan's sums count it."""
    folder: Path | None = None
    """The folder for slot files that the command names. None when the launch adds a private one."""
    token_bytes: int = 0
    fixed_bytes: int = 0
    """The recurrent state and the attention windows, which are as large whatever the length."""
    checkpoint_bytes: int = 0
    """The most that a slot's checkpoints add."""

    @property
    def rewinds(self) -> bool:
        """Whether the model can go back to any token. Hybrid and sliding-window models cannot."""
        return not self.fixed_bytes
