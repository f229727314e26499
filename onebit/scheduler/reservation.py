"""What a request may take of a shared KV pool, so that no request can make another fail."""

from dataclasses import dataclass

from onebit.engines.audio import longest_sound
from onebit.engines.running import LIMIT_KEYS, EngineRequest, UnservableError, context_exceeded, prompts_in
from onebit.runtime.engine import Engine
from onebit.scheduler.request import Task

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
    sound_seconds: float = 0.0


def output_allowed(prompt: int, share: int, pool: int) -> int:
    """A short prompt and its answer stay within one slot's share, so that such requests run side by side.

    A longer one may still write a whole share, and waits for the room.
    """
    return max(min(share - prompt if prompt <= share // 2 else share, pool - prompt), 0)


def _sequences(request: EngineRequest) -> int:
    """Prompts times answers to each."""
    document = request.document
    prompts = 1 if request.is_chat else len(prompts_in(document))
    answers = document.get("n_cmpl") or document.get("n")
    return prompts * (max(int(answers), 1) if isinstance(answers, int | float) else 1)


def _asked_output(request: EngineRequest, engine: Engine) -> int:
    for key in LIMIT_KEYS:
        if (asked := request.document.get(key)) is not None:
            return int(asked) if isinstance(asked, int | float) and asked >= 0 else _NO_LIMIT
    return engine.plan.limits.default_output or _NO_LIMIT


async def _upper_bound(request: EngineRequest, engine: Engine) -> int:
    """A token is at least a byte. What a chat template adds is measured once."""
    if not request.is_chat:
        return len(request.body) + _SPECIAL_TOKENS
    if engine.template_tokens is None:
        shortest = EngineRequest(
            "/v1/chat/completions", {"messages": [{"role": "user", "content": "."}]}, None
        )
        engine.template_tokens = await engine.count_tokens(shortest) or _UNMEASURED_TEMPLATE
    tools = _TOOL_INSTRUCTIONS if request.document.get("tools") else 0
    return len(request.body) + engine.template_tokens + tools


async def reserve(request: EngineRequest, task: Task, engine: Engine) -> Reservation:
    """Lowers the request's limit on its answer, where that is needed to make it fit."""
    plan = engine.plan
    if task is Task.AUDIO:  # What it takes of a pool is not known, so there it runs alone.
        return Reservation(1, plan.limits.ctx_size, 0, sound_seconds=longest_sound(request))
    sequences = min(_sequences(request), plan.limits.slots) if task is Task.GENERATE else 1
    if not plan.limits.shares_a_pool:
        return Reservation(sequences, 0, len(request.body) + (engine.template_tokens or 0))
    pool, share = plan.limits.ctx_size, plan.limits.ctx_per_slot
    if task is not Task.GENERATE:
        return Reservation(1, min(len(request.body), pool), len(request.body))

    asked, prompt = _asked_output(request, engine), await _upper_bound(request, engine)
    media = plan.projector and any(
        word in request.body for word in (b"image", b"audio", b"video", b"multimodal")
    )
    if media or (prompt + asked > share and prompt > share // 8):
        counted = await engine.count_tokens(request)
        if counted is None and (media or prompt + min(asked, share) > pool):
            # Nothing safe is known. Alone, it can fail no other request.
            return Reservation(sequences, pool, prompt)
        prompt = prompt if counted is None else counted
    if prompt >= pool:
        raise context_exceeded(prompt, pool)
    output = min(asked, output_allowed(prompt, share, pool))
    # The engine takes as many of a request's sequences at once as it has slots.
    if (prompt + output) * sequences > pool:
        output = min(output, pool // sequences - prompt)
        if output < 1:
            raise UnservableError(
                400, f"{sequences} sequences of {prompt} tokens do not fit the context of {pool} at once."
            )
    tokens = (prompt + output) * sequences
    if output == asked:
        return Reservation(sequences, tokens, prompt)
    request.update({key: output for key in LIMIT_KEYS if key == LIMIT_KEYS[0] or key in request.document})
    return Reservation(sequences, tokens, prompt, output)
