"""A conversation with a running server."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import httpx

from onebit.cli.load import plain_name
from onebit.errors import NotNowError, OnebitError, UsageError, did_you_mean

# The gateway sends keep-alive frames while a stream waits, so this much silence means that it is gone.
_TIMEOUT = httpx.Timeout(10, read=300)
_SEE_LOG = "See `onebit status` and `onebit logs`."

Listener = Callable[[str, bool], None]
"""Takes each piece of text, and whether it is reasoning."""


@dataclass(frozen=True)
class Answer:
    model: str
    content: str
    reasoning: str
    finish_reason: str | None
    prompt_tokens: int | None
    completion_tokens: int | None
    tokens_per_second: float | None
    ttft_seconds: float | None


def _named(models: list[dict[str, Any]], asked: str) -> str:
    presets = [name for each in models for name in each.get("presets", ())]
    known = {
        plain_name(name): each["name"]
        for each in models
        for name in (each["profile"], *each["aliases"], each["name"])
        if name
    } | {plain_name(name): name for name in presets}
    if plain_name(asked) in known:
        return str(known[plain_name(asked)])
    names = [*(each["name"] for each in models), *presets]
    raise UsageError(
        f"This server has no chat model named {asked!r}.",
        f"{did_you_mean(asked, names)}It has: {', '.join(names)}.",
    )


def pick_model(status: Mapping[str, Any], asked: str | None, profile: str | None = None) -> str:
    """The model or preset named, else the profile's, else the only chat model, else the only one that is loaded."""
    models = status["models"]
    chatty = [each for each in models if (each.get("plan") or {}).get("mode", "chat") == "chat"]
    names = [each["name"] for each in chatty]
    if not chatty:
        raise UsageError("This server has no chat model.", "Embedding and reranking models cannot chat.")
    if asked:
        return _named(chatty, asked)
    of_profile = [each for each in chatty if profile and (each["profile"] or "").lower() == profile.lower()]
    for choice in (of_profile, chatty, [each for each in chatty if each["state"] == "ready"]):
        if len(choice) == 1:
            return str(choice[0]["name"])
    raise UsageError("This server has several chat models.", f"Give --model with one of: {', '.join(names)}.")


def _failure(body: Any, status: int) -> OnebitError:
    error = body.get("error") if isinstance(body, dict) else None
    error = error if isinstance(error, dict) else {"message": error}
    if status == 200 and isinstance(error.get("code"), int):
        status = error["code"]
    kind = NotNowError if status in (429, 503) else UsageError if 400 <= status < 500 else OnebitError
    fallback = "Shorten the prompt, or check the options." if kind is UsageError else _SEE_LOG
    return kind(str(error.get("message") or f"The server answered {status}."), error.get("hint") or fallback)


def _json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """httpx's own splitter also breaks at U+2028 and the like, which a model may write."""
    rest = b""
    for chunk in response.iter_bytes():
        *whole, rest = (rest + chunk).split(b"\n")
        yield from whole


def _events(client: httpx.Client, body: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    try:
        with client.stream("POST", "/v1/chat/completions", json=body, timeout=_TIMEOUT) as response:
            if response.status_code != 200:
                raise _failure(_json(response.read()), response.status_code)
            for line in _lines(response):
                if not line.startswith(b"data:"):
                    continue
                if (data := line[5:].strip()) == b"[DONE]":
                    return
                event = _json(data)
                if not isinstance(event, dict) or "error" in event:
                    raise _failure(event, 200)
                yield event
    except httpx.HTTPError as error:
        raise OnebitError(f"The connection to the server broke: {error}.", _SEE_LOG) from None
    raise OnebitError("The answer broke off before its end.", _SEE_LOG)


@dataclass
class ChatSession:
    """History lives here only: nothing of it is written to disk."""

    client: httpx.Client
    model: str
    system: str | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)
    history: list[dict[str, str]] = field(default_factory=list)

    def ask(self, prompt: str, listener: Listener) -> Answer:
        """A turn that fails leaves the history as it was. One that is interrupted keeps what was said."""
        turn = {"role": "user", "content": prompt}
        opening = [{"role": "system", "content": self.system}] if self.system else []
        body = {"model": self.model, "messages": [*opening, *self.history, turn], **self.sampling}
        said = {"content": "", "reasoning_content": ""}
        started, first, finish = time.monotonic(), None, None
        figures: dict[str, Any] = {}
        try:
            for event in _events(
                self.client, body | {"stream": True, "stream_options": {"include_usage": True}}
            ):
                figures |= (event.get("timings") or {}) | (event.get("usage") or {})
                for choice in event.get("choices") or ():
                    finish = choice.get("finish_reason") or finish
                    for key in ("reasoning_content", "content"):
                        if piece := (choice.get("delta") or {}).get(key):
                            first = first or time.monotonic()
                            said[key] += piece
                            listener(piece, key != "content")
        except KeyboardInterrupt:
            if said["content"]:
                self.history += [turn, {"role": "assistant", "content": said["content"]}]
            raise
        self.history += [turn, {"role": "assistant", "content": said["content"]}]
        return Answer(
            model=self.model,
            content=said["content"],
            reasoning=said["reasoning_content"],
            finish_reason=finish,
            prompt_tokens=figures.get("prompt_tokens"),
            completion_tokens=figures.get("completion_tokens"),
            # One token takes no time between tokens, and the engine then reports a million a second.
            tokens_per_second=figures.get("predicted_per_second")
            if figures.get("predicted_n", 0) > 1
            else None,
            ttft_seconds=first - started if first else None,
        )
