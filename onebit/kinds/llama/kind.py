"""How to reach a llama-server, warm it up and see its progress."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from onebit.config.layers import Stack
from onebit.engines import registering
from onebit.engines.store import EngineRecord
from onebit.errors import UsageError
from onebit.kinds.address import Address
from onebit.kinds.base import Caller, EngineRequest, EngineToAdd, Kind, SlotProgress, UnservableError
from onebit.kinds.faults import Failure, Refusal
from onebit.kinds.llama import failures, gather, refusals
from onebit.kinds.llama.counting import LlamaCounter
from onebit.kinds.llama.link_folder import launch_flags
from onebit.kinds.llama.quotes import QuoteFilter
from onebit.kinds.llama.slots import LlamaSlots
from onebit.kinds.llama.template import LlamaTemplates
from onebit.models.chosen import Chooser
from onebit.plan.values import Plan

_LARGEST_BODY = 100 << 20
_VERBOSITY_FLAGS = {"-lv", "--verbosity", "--log-verbosity", "-v", "--verbose", "--log-verbose"}


def _progress(slot: dict[str, Any]) -> SlotProgress:
    following = slot.get("next_token") or {}
    decoded = (following[0] if isinstance(following, list) else following).get("n_decoded", 0)
    return SlotProgress(slot.get("id_task"), slot.get("n_prompt_tokens_processed", 0), decoded)


class Llama(Kind):
    name = "llama"
    reports_progress = True
    counter = LlamaCounter()
    slots = LlamaSlots()
    templates = LlamaTemplates()

    def inspect(self, asked: EngineToAdd) -> EngineRecord:
        if asked.command or asked.binary is None:
            raise UsageError(
                "A llama-server is added with --binary PATH.", "For a --command, give --kind openai as well."
            )
        return registering.inspect_llama_server(asked.name, asked.binary, asked.family)

    def plan(self, stack: Stack, strict: bool) -> Plan:
        return gather.plan_model(stack, strict)

    def preview(self, stack: Stack, choose: Chooser) -> Plan:
        return gather.plan_model(stack, strict=False, choose=choose)

    def replan(self, plan: Plan) -> Plan:
        return gather.plan_again(plan)

    def command(self, plan: Plan, address: Address) -> list[str]:
        assert isinstance(address, Path)
        return [*plan.argv, *launch_flags(plan), "--host", str(address)]

    def settings_to_log_placement(self, plan: Plan) -> dict[str, Any]:
        is_quiet = plan.device != "cpu" and not _VERBOSITY_FLAGS.intersection(plan.argv)
        # 1 would report only the warm-up's graph, and a fall to the CPU may come only with several sequences.
        report = {"env": {"GGML_HRX_REPORT": "2"}} if plan.device == "hrx" else {}
        return report | ({"args": ("-lv", "4")} if is_quiet else {})

    def log_filter(self) -> Callable[[str], str | None]:
        return QuoteFilter()

    async def is_loaded(self, engine: Caller) -> bool:
        return (await engine.call("/health", timeout=1))[0] == 200

    async def try_request(self, engine: Caller, timeout: float) -> tuple[int, Any]:
        if engine.plan.mode == "embedding":
            return await engine.call("/embeddings", {"input": "Hello"}, timeout=timeout)
        if engine.plan.mode == "reranking":
            return await engine.call(
                "/v1/rerank", {"query": "Hello", "documents": ["Hello"]}, timeout=timeout
            )
        body = {"prompt": "One, two, three,", "n_predict": 2, "temperature": 0, "cache_prompt": False}
        return await engine.call("/completion", body, timeout=timeout)

    async def progress(self, engine: Caller, timeout: float) -> list[SlotProgress] | None:
        status, slots = await engine.call("/slots", timeout=timeout)
        if status != 200 or not isinstance(slots, list):
            return None
        return [_progress(slot) for slot in slots if isinstance(slot, dict) and slot.get("is_processing")]

    async def is_responsive(self, engine: Caller, timeout: float) -> bool:
        return (await engine.call("/health", timeout=timeout))[0] > 0

    async def metrics(self, engine: Caller) -> str:
        status, text = await engine.call("/metrics", timeout=2)
        return text if status == 200 and isinstance(text, str) else ""

    async def has_page(self, engine: Caller) -> bool:
        # 415 is how an engine says that it has the page, but only compressed.
        return (await engine.call("/", timeout=2))[0] in (200, 415)

    def recognise(self, lines: Iterable[str], on_gpu: bool = True) -> Failure | None:
        return failures.recognise(lines, on_gpu)

    def explain_exit(self, status: int, lines: Iterable[str], served: bool, on_gpu: bool) -> Failure:
        return failures.from_exit(status, lines, served, on_gpu)

    def fit_request(self, plan: Plan, request: EngineRequest) -> None:
        if len(request.body) > _LARGEST_BODY:
            raise UnservableError(413, "The request's body is over llama-server's limit of 100 MiB.")

    def refusal(self, plan: Plan, message: str) -> Refusal | None:
        return refusals.refusal(plan, message)

    def missing_gpu(self, plan: Plan, lines: Iterable[str]) -> Failure | None:
        found = failures.recognise(lines)
        if plan.device == "cpu" or not found or found.cause != "no-gpu":
            return None
        # A build with several back ends complains about those that it is not using.
        about_ours = ("vulkan" in str(found.line)) == (plan.device == "vulkan")
        return found if about_ours or "no usable GPU" in str(found.line) else None
