"""The pinned sources, from vendor/llama.cpp/pins.yaml."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from onebit.config import folders, yamlfile
from onebit.errors import UsageError, did_you_mean


class _Data(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Repository(_Data):
    url: str
    commit: str
    """The full id, or the start of one."""
    branch: str | None = None
    caveat: str | None = None


class Mirror(_Data):
    """A Python source release that holds the pinned tree in one of its folders."""

    package: str
    version: str
    sha256: str
    folder: str


class Pin(_Data):
    name: str
    family: str
    devices: tuple[str, ...]
    repository: Repository
    mirror: Mirror | None = None
    runtime: Repository | None = None
    """hrx-system, for a build for hrx."""
    cmake: dict[str, str] = {}
    """Options that replace the device's."""
    hip_kernels: bool = False
    """Whether its HRX back end compiles HIP kernels too."""
    patches: tuple[str, ...] = ()

    def patch_files(self) -> list[Path]:
        return [folders.shipped("vendor/llama.cpp/patches") / name for name in self.patches]


def all_pins() -> dict[str, Pin]:
    listed = yamlfile.load(folders.shipped("vendor/llama.cpp/pins.yaml"))
    return {name: Pin(name=name, **values) for name, values in listed.items()}


def get_pin(name: str) -> Pin:
    pins = all_pins()
    if name.lower() not in pins:
        raise UsageError(
            f"There is no pin named {name!r}.", f"{did_you_mean(name, pins)}The pins are {', '.join(pins)}."
        )
    return pins[name.lower()]
