"""What a kind of engine must say about itself. `registry.py` lists the kinds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onebit.builds.store import EngineRecord
from onebit.config.layers import Stack
from onebit.engines.capabilities import Capabilities, Template
from onebit.engines.faults import Failure, Refusal
from onebit.engines.running import Address, EngineRequest, RunningEngine, SlotProgress
from onebit.models.chosen import Chooser
from onebit.plan.values import Notice, Plan


@dataclass(frozen=True)
class EngineToAdd:
    """What `onebit engine add` was given."""

    name: str
    binary: str | None = None
    command: str | None = None
    family: str | None = None


class Kind(ABC):
    """Holds no state: one object serves every engine of its kind."""

    name: str

    @abstractmethod
    def inspect(self, asked: EngineToAdd) -> EngineRecord:
        """Checks a program that the user built or installed, and makes its record."""

    @abstractmethod
    def plan(self, stack: Stack, strict: bool) -> Plan:
        """Strict is for a start. Otherwise a missing engine, GPU or worker is a warning."""

    def preview(self, stack: Stack, choose: Chooser) -> Plan | None:
        """Plans from the headers that `choose` reads on the hub. None for a kind that needs the files."""
        return None

    def replan(self, plan: Plan) -> Plan:
        """The same model on the same engine and GPU, by the numbers that the devices have now."""
        return plan

    def address(self, socket: Path) -> Address:
        """Chooses where one start is to listen. `socket` is a private path that it may use."""
        return socket

    @abstractmethod
    def command(self, plan: Plan, address: Address) -> list[str]:
        """The plan's argv, with the address to listen on."""

    def args_affecting_kv_cache(self, plan: Plan) -> Sequence[str]:
        """The words of the command, less only those that are known to change nothing in a slot."""
        return plan.argv

    def settings_for_verify(self, plan: Plan) -> dict[str, Any]:
        """Further settings that make the engine show what is checked, such as what it put on the GPU."""
        return {}

    def log_filter(self) -> Callable[[str], str | None]:
        """Makes a filter for one process's output, which takes out what it quotes of requests."""
        return lambda line: line

    @abstractmethod
    async def is_loaded(self, engine: RunningEngine) -> bool: ...

    @abstractmethod
    async def try_request(self, engine: RunningEngine, timeout: float) -> tuple[int, Any]:
        """Sends the smallest request that makes the model compute."""

    async def learn_capabilities(self, engine: RunningEngine) -> Capabilities:
        """Asks an engine that has answered its first request. Raises NoAnswerError and NotNowError."""
        return Capabilities()

    async def learn_template(self, engine: RunningEngine) -> Template:
        """For an engine that `renders_template`. It uses no slot, and raises as `learn_capabilities` does."""
        return Template()

    async def count_tokens(self, engine: RunningEngine, request: EngineRequest) -> int | None:
        """The request's longest prompt, exactly. None if it cannot be counted. Raises NoAnswerError."""
        return None

    async def can_decode(self, engine: RunningEngine, part: dict[str, Any]) -> bool:
        """False if a chat's image or sound is known to fail any request that holds it. It uses no slot."""
        return True

    async def progress(self, engine: RunningEngine, timeout: float) -> list[SlotProgress] | None:
        """The busy slots. None when the engine does not say."""
        return None

    async def is_responsive(self, engine: RunningEngine, timeout: float) -> bool | None:
        """Whether it answers a request that it would answer however busy it is. None if there is no such request."""
        return None

    async def metrics(self, engine: RunningEngine) -> str:
        """The engine's own figures, in Prometheus's text format."""
        return ""

    @abstractmethod
    def failure_in_log(self, lines: Iterable[str], on_gpu: bool = True) -> Failure | None:
        """Names the failure that these lines of output show, if any."""

    @abstractmethod
    def explain_exit(self, status: int, lines: Iterable[str], served: bool, on_gpu: bool) -> Failure: ...

    def missing_gpu(self, plan: Plan, lines: Iterable[str]) -> Failure | None:
        """For an engine that has loaded: whether its output shows that it runs without the planned GPU."""
        return None

    def load_warnings(self, plan: Plan, lines: Iterable[str]) -> list[Notice]:
        """For an engine that has loaded: what its output shows that it does otherwise than planned."""
        return []

    def refusal(self, plan: Plan, message: str) -> Refusal | None:
        """Reads the message of an answer with a status of 500 or more. None unless the request is at fault."""
        return None

    def fit_request(self, plan: Plan, request: EngineRequest) -> None:  # noqa: B027 (most kinds need nothing)
        """Changes a request, or gives it a translator, where this kind would trip. Raises UnservableError."""
