"""What a request may take of a shared KV pool, so that no request can make another fail."""

from dataclasses import dataclass

from onebit.engines.base import EngineRequest
from onebit.gateway.errors import ApiError
from onebit.gateway.routes import Route
from onebit.runtime.engine import Engine

_UNMEASURED_TEMPLATE = 2048
_TOOL_INSTRUCTIONS = 1024
_SPECIAL_TOKENS = 2
_NO_LIMIT = 1 << 62


@dataclass(slots=True)
class Reservation:
    slots: int
    tokens: int
    """Of a shared pool, for the prompts and their longest answers."""
    prompt_bound: int
    capped_at: int | None = None
    """The limit on its answer, when that is less than it asked for."""


def output_allowed(prompt: int, share: int, pool: int) -> int:
    """A short prompt and its answer stay within one slot's share, so that such requests run side by side.

    A longer one may still write a whole share, and waits for the room.
    """
    return max(min(share - prompt if prompt <= share // 2 else share, pool - prompt), 0)


def _has_template(request: EngineRequest) -> bool:
    return request.route.endswith(("/chat/completions", "/responses", "/messages"))


def _sequences(request: EngineRequest) -> int:
    """Prompts times answers to each. A list with a number in it is one prompt of token ids."""
    document = request.document
    prompt = None if _has_template(request) else document.get("prompt")
    is_batch = isinstance(prompt, list) and not any(isinstance(each, int) for each in prompt)
    prompts = len(prompt) if isinstance(prompt, list) and is_batch else 1
    answers = document.get("n_cmpl") or document.get("n")
    return max(prompts, 1) * (max(int(answers), 1) if isinstance(answers, int | float) else 1)


def _asked_output(route: Route, request: EngineRequest, engine: Engine) -> int:
    for key in route.limit_keys:
        if (asked := request.document.get(key)) is not None:
            return int(asked) if isinstance(asked, int | float) and asked >= 0 else _NO_LIMIT
    return route.dialect.default_output or engine.plan.limits.default_output or _NO_LIMIT


async def _count(request: EngineRequest, engine: Engine) -> int | None:
    """The longest prompt of the request, exactly."""
    if engine.kind.counter is None:
        return None
    async with engine.counting:
        return await engine.kind.counter.count(engine, request)


async def _upper_bound(request: EngineRequest, engine: Engine) -> int:
    """A token is at least a byte. What a chat template adds is measured once."""
    if not _has_template(request):
        return len(request.body) + _SPECIAL_TOKENS
    if engine.template_tokens is None:
        shortest = EngineRequest(
            "/v1/chat/completions", {"messages": [{"role": "user", "content": "."}]}, None
        )
        engine.template_tokens = await _count(shortest, engine) or _UNMEASURED_TEMPLATE
    tools = _TOOL_INSTRUCTIONS if request.document.get("tools") else 0
    return len(request.body) + engine.template_tokens + tools


async def reserve(route: Route, request: EngineRequest, engine: Engine) -> Reservation:
    """Lowers the request's limit on its answer, where that is needed to make it fit."""
    plan = engine.plan
    sequences = min(_sequences(request), plan.limits.slots) if route.limit_keys else 1
    if not plan.limits.shares_a_pool:
        return Reservation(sequences, 0, len(request.body) + (engine.template_tokens or 0))
    pool, share = plan.limits.ctx_size, plan.limits.ctx_per_slot
    if not route.limit_keys:
        # The text of an embedding is bounded by its bytes; what audio takes is not known, so it runs alone.
        audio = any(word in request.path for word in ("audio", "tts"))
        return Reservation(1, pool if audio else min(len(request.body), pool), len(request.body))

    asked, prompt = _asked_output(route, request, engine), await _upper_bound(request, engine)
    media = plan.projector and any(
        word in request.body for word in (b"image", b"audio", b"video", b"multimodal")
    )
    if media or (prompt + asked > share and prompt > share // 8):
        counted = await _count(request, engine)
        if counted is None and (media or prompt + min(asked, share) > pool):
            # Nothing safe is known. Alone, it can fail no other request.
            return Reservation(sequences, pool, prompt)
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
    tokens = (prompt + output) * sequences
    if output == asked:
        return Reservation(sequences, tokens, prompt)
    keys = route.limit_keys
    request.update({key: output for key in keys if key == keys[0] or key in request.document})
    return Reservation(sequences, tokens, prompt, output)
