"""What a request may take of a shared KV pool, so that no request can make another fail."""

import json
from dataclasses import dataclass
from typing import Any

import orjson

from onebit.gateway.admission import Cost, output_allowed
from onebit.gateway.apis import ApiError
from onebit.gateway.call import Call
from onebit.runtime.engine import Engine

_COUNT_SECONDS = 120
_UNMEASURED_TEMPLATE = 2048
_TOOL_INSTRUCTIONS = 1024
_SPECIAL_TOKENS = 2
_ANTHROPIC_DEFAULT_OUTPUT = 4096
_NO_LIMIT = 1 << 62


@dataclass(slots=True)
class Reservation:
    cost: Cost
    body: bytes
    prompt_bound: int
    capped_at: int | None = None


class EngineGoneError(Exception):
    """The request has not reached the engine, and can wait for the next one."""


def _prompts(call: Call) -> list[Any]:
    """A completion may carry several prompts. A list with a number in it is one prompt of token ids."""
    prompt = call.document.get("prompt")
    several = isinstance(prompt, list) and prompt and not any(isinstance(each, int) for each in prompt)
    return prompt if several and isinstance(prompt, list) and not call.route.counter else [prompt]


def _choices(call: Call) -> int:
    count = call.document.get("n_cmpl") or call.document.get("n")
    return count if isinstance(count, int) and count > 1 else 1


def _asked_output(call: Call, engine: Engine) -> int:
    for key in call.route.limit_keys:
        if (asked := call.document.get(key)) is not None:
            return int(asked) if isinstance(asked, int | float) and asked >= 0 else _NO_LIMIT
    return (
        _ANTHROPIC_DEFAULT_OUTPUT
        if call.route.dialect == "anthropic"
        else engine.plan.default_output or _NO_LIMIT
    )


async def _ask(engine: Engine, path: str, body: Any, key: str) -> Any:
    """None when the engine lacks the route or rejects the request."""
    status, answer = await engine.call(path, body, timeout=_COUNT_SECONDS)
    if status == 0:
        raise EngineGoneError
    return answer.get(key) if status == 200 and isinstance(answer, dict) else None


async def _count_text(engine: Engine, prompt: Any) -> int | None:
    if isinstance(prompt, list) and all(isinstance(each, int) for each in prompt):
        return len(prompt)
    tokens = await _ask(engine, "/tokenize", {"content": prompt, "add_special": True}, "tokens")
    return len(tokens) if isinstance(tokens, list) and isinstance(prompt, str | list) else None


async def _count_chat(engine: Engine, counter: str, body: bytes) -> int | None:
    counted = await _ask(engine, counter, body, "input_tokens")
    if counted is None and "/chat/" in counter and not engine.plan.facts.projector:
        text = await _ask(engine, "/apply-template", body, "prompt")
        return await _count_text(engine, text) if text else None
    return counted if isinstance(counted, int) else None


async def _count(call: Call, engine: Engine) -> int | None:
    """The longest prompt of the request, exactly."""
    async with engine.counting:
        if call.route.counter:
            return await _count_chat(engine, call.route.counter, call.body)
        if call.request.path == "/infill":
            return None
        counts = [await _count_text(engine, prompt) for prompt in _prompts(call)]
    return None if None in counts else max(count or 0 for count in counts)


async def _upper_bound(call: Call, engine: Engine) -> int:
    """A token is at least a byte. What a chat template adds is measured once."""
    if not call.route.counter:
        return len(call.body) + _SPECIAL_TOKENS
    if engine.template_tokens is None:
        empty = orjson.dumps({"messages": [{"role": "user", "content": "."}]})
        async with engine.counting:
            if engine.template_tokens is None:
                counted = await _count_chat(engine, "/v1/chat/completions/input_tokens", empty)
                engine.template_tokens = counted or _UNMEASURED_TEMPLATE
    return len(call.body) + engine.template_tokens + (_TOOL_INSTRUCTIONS if call.document.get("tools") else 0)


def _with_limit(call: Call, output: int) -> bytes:
    keys = call.route.limit_keys
    limited = call.document | {key: output for key in keys if key == keys[0] or key in call.document}
    try:
        return orjson.dumps(limited)
    except TypeError:  # orjson writes less nesting than it reads.
        return json.dumps(limited).encode()


async def reserve(call: Call, engine: Engine) -> Reservation:
    plan = engine.plan
    sequences = min(len(_prompts(call)) * _choices(call), plan.slots) if call.route.limit_keys else 1
    if not plan.kv_unified or plan.slots == 1:
        return Reservation(Cost(sequences, 0), call.body, len(call.body) + (engine.template_tokens or 0))
    pool, share = plan.ctx_size, plan.ctx_per_slot
    if not call.route.limit_keys:
        # The text of an embedding is bounded by its bytes; what audio takes is not known, so it runs alone.
        audio = any(word in call.request.path for word in ("audio", "tts"))
        return Reservation(Cost(1, pool if audio else min(len(call.body), pool)), call.body, len(call.body))

    asked, prompt = _asked_output(call, engine), await _upper_bound(call, engine)
    media = plan.facts.projector and any(
        word in call.body for word in (b"image", b"audio", b"video", b"multimodal")
    )
    if media or (prompt + asked > share and prompt > share // 8):
        counted = await _count(call, engine)
        if counted is None and (media or prompt + min(asked, share) > pool):
            # Nothing safe is known. Alone, it can fail no other request.
            return Reservation(Cost(sequences, pool), call.body, prompt)
        prompt = prompt if counted is None else counted
    if prompt >= pool:
        raise ApiError(
            400,
            f"request ({prompt} tokens) exceeds the available context size ({pool} tokens)",
            type="exceed_context_size_error",
            n_prompt_tokens=prompt,
            n_ctx=pool,
        )
    output = min(asked, output_allowed(prompt, share, pool))
    # The engine takes as many of a request's sequences at once as it has slots.
    if (prompt + output) * sequences > pool:
        output = min(output, pool // sequences - prompt)
        if output < 1:
            raise ApiError(
                400, f"{sequences} sequences of {prompt} tokens do not fit the context of {pool} at once."
            )
    cost = Cost(sequences, (prompt + output) * sequences)
    if output == asked:
        return Reservation(cost, call.body, prompt)
    return Reservation(cost, _with_limit(call, output), prompt, output)
