"""The scales that a client gave a model's adapters, which each new engine must be given too."""

from onebit.engines.faults import EngineFaultError, Failure
from onebit.engines.running import EngineRequest
from onebit.runtime.engine import Engine
from onebit.runtime.log import Log


def _adapters(engine: Engine) -> list[str]:
    return slots.adapters(engine.plan) if (slots := engine.capabilities.slots) else []


class AdapterScales:
    def __init__(self) -> None:
        self._request: EngineRequest | None = None
        self._adapters: list[str] = []

    def remember(self, engine: Engine, accepted: EngineRequest) -> None:
        self._request, self._adapters = accepted, _adapters(engine)

    async def set_again(self, engine: Engine, log: Log) -> None:
        if self._request and self._adapters != _adapters(engine):
            self._request = None
            log.warning(
                f"[{engine.plan.name}] Its adapters have changed, so they have the scales of its settings."
            )
        if self._request:
            engine.scale_changes += 1
            seconds = engine.plan.settings.stall_timeout
            if (await engine.call(self._request.path, self._request.body, timeout=seconds))[0] != 200:
                raise EngineFaultError(
                    Failure("warm-up-failed", "The engine did not take its adapters' scales")
                )
