"""How to reach a llama-server, warm it up and see its progress."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from onebit.builds import registering
from onebit.builds.store import EngineRecord
from onebit.config.layers import Stack
from onebit.engines import audio
from onebit.engines.capabilities import Capabilities, Patch, Template
from onebit.engines.faults import Failure, Refusal
from onebit.engines.kind import EngineToAdd, Kind
from onebit.engines.llama import errors, failures, gather
from onebit.engines.llama.errors import QuoteFilter
from onebit.engines.llama.planning.flags import without
from onebit.engines.llama.slots import LlamaSlots, launch_flags
from onebit.engines.llama.template import TemplateProber
from onebit.engines.running import (
    Address,
    EngineRequest,
    RunningEngine,
    SlotProgress,
    UnservableError,
    ask_json,
    prompts_in,
)
from onebit.errors import UsageError
from onebit.models.chosen import Chooser
from onebit.plan.purposes import has_projector_for
from onebit.plan.values import Plan

_SECONDS = 120
_CHAT_COUNTER = "/v1/chat/completions/input_tokens"
_MEDIA = {"vision": "image", "audio": "audio", "video": "video"}
# The context is not among them: past its original one, a LongRoPE model turns every key by other angles.
_NO_BEARING_ON_A_SLOT = """--alias --device --spec-draft-device -ngl -ts -ncmoe -t -tb -b -ub --load-mode -lv -v
--max-pause --spec-adaptive
--metrics --cache-ram --ctx-checkpoints --slot-save-path -n -s --temp --top-k --top-p --min-p""".split()
_LARGEST_BODY = 100 << 20
_VERBOSITY_FLAGS = {"-lv", "--verbosity", "--log-verbosity", "-v", "--verbose", "--log-verbose"}


async def _ask(engine: RunningEngine, path: str, body: Any, key: str) -> Any:
    return (await ask_json(engine, path, body, timeout=_SECONDS)).get(key)


async def _count_text(engine: RunningEngine, prompt: Any) -> int | None:
    if isinstance(prompt, list) and all(isinstance(each, int) for each in prompt):
        return len(prompt)
    tokens = await _ask(engine, "/tokenize", {"content": prompt, "add_special": True}, "tokens")
    return len(tokens) if isinstance(tokens, list) and isinstance(prompt, str | list) else None


async def _count_chat(engine: RunningEngine, body: bytes) -> int | None:
    counted = await _ask(engine, _CHAT_COUNTER, body, "input_tokens")
    # Older engines have no route that counts, but can render the prompt. Images would be missing from that.
    if counted is None and not engine.plan.projector:
        text = await _ask(engine, "/apply-template", body, "prompt")
        return await _count_text(engine, text) if text else None
    return counted if isinstance(counted, int) else None


async def _infill_layout(engine: RunningEngine, start_token: str) -> str | None:
    """Only the engine knows the model's tokens for this. It will add the start token to a prompt again."""
    body = {"input_prefix": "{prefix}", "input_suffix": "{suffix}", "n_predict": 0, "cache_prompt": False}
    prompt = await _ask(engine, "/infill", body, "prompt") if engine.plan.mode == "chat" else None
    return prompt.removeprefix(start_token) if isinstance(prompt, str) and "{suffix}" in prompt else None


def _progress(slot: dict[str, Any]) -> SlotProgress:
    following = slot.get("next_token") or {}
    decoded = (following[0] if isinstance(following, list) else following).get("n_decoded", 0)
    return SlotProgress(slot.get("id_task"), slot.get("n_prompt_tokens_processed", 0), decoded)


class Llama(Kind):
    name = "llama"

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
        return gather.replan(plan)

    def command(self, plan: Plan, address: Address) -> list[str]:
        assert isinstance(address, Path)
        return [*plan.argv, *launch_flags(plan), "--host", str(address)]

    def args_affecting_kv_cache(self, plan: Plan) -> list[str]:
        return [plan.argv[0], *without(plan.argv[1:], _NO_BEARING_ON_A_SLOT)]

    def settings_for_verify(self, plan: Plan) -> dict[str, Any]:
        is_quiet = plan.device != "cpu" and not _VERBOSITY_FLAGS.intersection(plan.argv)
        # 1 would report only the warm-up's graph, and a fall to the CPU may come only with several sequences.
        report = {"env": {"GGML_HRX_REPORT": "2"}} if plan.device == "hrx" else {}
        # A draft that rests would leave the checks of drafts nothing to judge.
        args = (
            *(("-lv", "4") if is_quiet else ()),
            *(("--no-spec-adaptive",) if "--spec-adaptive" in plan.argv else ()),
        )
        return report | ({"args": args} if args else {})

    def log_filter(self) -> Callable[[str], str | None]:
        return QuoteFilter()

    async def is_loaded(self, engine: RunningEngine) -> bool:
        return (await engine.call("/health", timeout=1))[0] == 200

    async def try_request(self, engine: RunningEngine, timeout: float) -> tuple[int, Any]:
        if engine.plan.mode in audio.ROUTES:
            limit = "n_predict" if engine.plan.mode == "speech" else "max_tokens"
            return await audio.try_request(engine, {limit: 4}, timeout)
        if engine.plan.mode == "embedding":
            return await engine.call("/embeddings", {"input": "Hello"}, timeout=timeout)
        if engine.plan.mode == "reranking":
            return await engine.call(
                "/v1/rerank", {"query": "Hello", "documents": ["Hello"]}, timeout=timeout
            )
        body = {"prompt": "One, two, three,", "n_predict": 2, "temperature": 0, "cache_prompt": False}
        return await engine.call("/completion", body, timeout=timeout)

    async def learn_capabilities(self, engine: RunningEngine) -> Capabilities:
        properties = await ask_json(engine, "/props", timeout=_SECONDS)
        taken = properties.get("modalities")
        return Capabilities(
            reports_progress=True,
            slots=LlamaSlots(),
            is_llama_server=True,
            infill_layout=await _infill_layout(engine, properties.get("bos_token") or ""),
            renders_template="chat_template" in properties,
            media=frozenset(_MEDIA[key] for key in _MEDIA if taken.get(key)) if taken else None,
            voices=tuple(properties.get("voices") or ()),
            patches=frozenset(each for each in Patch if properties.get(each)),
            # 415 is how an engine says that it has the page, but only compressed.
            has_page=(await engine.call("/", timeout=_SECONDS))[0] in (200, 415),
        )

    async def learn_template(self, engine: RunningEngine) -> Template:
        return await TemplateProber(engine).learn()

    async def count_tokens(self, engine: RunningEngine, request: EngineRequest) -> int | None:
        if request.is_chat:
            return await _count_chat(engine, request.body)
        if request.route == "/infill":
            return None
        counts = [await _count_text(engine, each) for each in prompts_in(request.document)]
        return None if None in counts else max(count or 0 for count in counts)

    async def can_decode(self, engine: RunningEngine, part: dict[str, Any]) -> bool:
        """Counting decodes it. An engine without that route answers 404."""
        body = {"messages": [{"role": "user", "content": [part]}]}
        return (await engine.call(_CHAT_COUNTER, body, timeout=_SECONDS))[0] not in (400, 500)

    async def progress(self, engine: RunningEngine, timeout: float) -> list[SlotProgress] | None:
        status, slots = await engine.call("/slots", timeout=timeout)
        if status != 200 or not isinstance(slots, list):
            return None
        return [_progress(slot) for slot in slots if isinstance(slot, dict) and slot.get("is_processing")]

    async def is_responsive(self, engine: RunningEngine, timeout: float) -> bool:
        return (await engine.call("/health", timeout=timeout))[0] > 0

    async def metrics(self, engine: RunningEngine) -> str:
        status, text = await engine.call("/metrics", timeout=2)
        return text if status == 200 and isinstance(text, str) else ""

    def failure_in_log(self, lines: Iterable[str], on_gpu: bool = True) -> Failure | None:
        return failures.failure_in_log(lines, on_gpu)

    def explain_exit(self, status: int, lines: Iterable[str], served: bool, on_gpu: bool) -> Failure:
        return failures.from_exit(status, lines, served, on_gpu)

    def fit_request(self, plan: Plan, request: EngineRequest) -> None:
        if len(request.body) > _LARGEST_BODY:
            raise UnservableError(413, "The request's body is over llama-server's limit of 100 MiB.")
        if (purpose := audio.purpose_of(request)) and not has_projector_for(purpose, plan.projector):
            raise UnservableError(
                400, f"{plan.name} is no model for {purpose}. Serve one, with `purpose: {purpose}`."
            )

    def refusal(self, plan: Plan, message: str) -> Refusal | None:
        return errors.refusal(plan, message)

    def missing_gpu(self, plan: Plan, lines: Iterable[str]) -> Failure | None:
        found = failures.failure_in_log(lines)
        if plan.device == "cpu" or not found or found.cause != "no-gpu":
            return None
        # A build with several back ends complains about those that it is not using.
        about_ours = ("vulkan" in str(found.line)) == (plan.device == "vulkan")
        return found if about_ours or "no usable GPU" in str(found.line) else None
