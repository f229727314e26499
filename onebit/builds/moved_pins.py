"""Which engines onebit built from a pin that has moved since."""

from onebit.builds import pins
from onebit.builds.store import EngineRecord
from onebit.config.devices import device_profile
from onebit.config.files import sha256_file

# A record of 0.2 does not say whether its source was a choice. Its pins had no patches, and these runtimes.
_RUNTIMES_OF_0_2 = {"hrx": "51b1739", "hrx-next": "8280419"}


def _follows_pin(engine: EngineRecord) -> bool:
    if engine.follows_pin is not None:
        return engine.follows_pin
    if not engine.pin or engine.patches:
        return False
    if runtime := _RUNTIMES_OF_0_2.get(engine.pin):
        return (engine.runtime_commit or "").startswith(runtime)
    return True


def is_old(engine: EngineRecord) -> bool:
    """False for an engine that the user added, or whose source or patches the user chose."""
    if not _follows_pin(engine):
        return False
    device = engine.devices[0]
    pin = pins.get_pin(device_profile(device).build.pin)
    runtime = pin.runtime.commit if pin.runtime and device == "hrx" else ""
    return not (
        (engine.commit or "").startswith(pin.repository.commit)
        and (engine.runtime_commit or "").startswith(runtime)
        and [patch["sha256"] for patch in engine.patches] == list(map(sha256_file, pin.patch_files()))
    )
