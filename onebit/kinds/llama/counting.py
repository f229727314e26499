"""Counting a request's prompt with llama-server's own tokenizer and chat template."""

from typing import Any

from onebit.errors import NotNowError
from onebit.kinds.base import NO_ANSWER, NOT_ASKED, Caller, EngineRequest, NoAnswerError

_SECONDS = 120
_CHAT_COUNTER = "/v1/chat/completions/input_tokens"
_COUNTER_OF_ROUTE = {
    "/chat/completions": _CHAT_COUNTER,
    "/responses": "/v1/responses/input_tokens",
    "/messages": "/v1/messages/count_tokens",
}


async def _ask(engine: Caller, path: str, body: Any, key: str) -> Any:
    """Gives one field of the answer, or None when the engine lacks the route or rejects the request."""
    status, answer = await engine.call(path, body, timeout=_SECONDS)
    if status == NO_ANSWER:
        raise NoAnswerError
    if status == NOT_ASKED:
        raise NotNowError(answer)
    return answer.get(key) if status == 200 and isinstance(answer, dict) else None


async def _count_text(engine: Caller, prompt: Any) -> int | None:
    if isinstance(prompt, list) and all(isinstance(each, int) for each in prompt):
        return len(prompt)
    tokens = await _ask(engine, "/tokenize", {"content": prompt, "add_special": True}, "tokens")
    return len(tokens) if isinstance(tokens, list) and isinstance(prompt, str | list) else None


async def _count_chat(engine: Caller, counter: str, body: bytes) -> int | None:
    counted = await _ask(engine, counter, body, "input_tokens")
    # Older engines have no route that counts, but can render the prompt. Images would be missing from that.
    if counted is None and counter == _CHAT_COUNTER and not engine.plan.projector:
        text = await _ask(engine, "/apply-template", body, "prompt")
        return await _count_text(engine, text) if text else None
    return counted if isinstance(counted, int) else None


class LlamaCounter:
    async def count(self, engine: Caller, request: EngineRequest) -> int | None:
        route = request.route.removeprefix("/v1")
        if counter := _COUNTER_OF_ROUTE.get(route):
            return await _count_chat(engine, counter, request.body)
        if route == "/infill":
            return None
        # A completion may carry several prompts. A list with a number in it is one prompt of token ids.
        prompt: Any = request.document.get("prompt")
        several = isinstance(prompt, list) and prompt and not any(isinstance(each, int) for each in prompt)
        counts = [await _count_text(engine, each) for each in (prompt if several else [prompt])]
        return None if None in counts else max(count or 0 for count in counts)
