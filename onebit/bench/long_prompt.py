"""What a long prompt and short requests cost each other, when they share an engine."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from onebit.engines.generation import Generation, Prompt
from onebit.verify.client import Client, concurrently
from onebit.verify.workloads import PromptWriter

_CHAT_TOKENS = 20
_SHORTEST_PROMPT = 32


@dataclass(frozen=True)
class BesideLongPrompt:
    """Times are in seconds."""

    tokens: int
    alone: float
    """The long prompt, with nothing beside it."""
    shared: float
    """The same, while a short chat comes and is answered."""
    first_token: float
    """That chat's wait."""
    longest_pause: float
    """Of a stream that was running when the long prompt came."""


def _longest_pause(client: Client, short: Prompt, long: Prompt, most_tokens: int) -> float:
    with closing(client.events(*client.request(short, most_tokens))) as stream, ThreadPoolExecutor(1) as pool:
        next(stream, None)
        last, longest, reading = time.perf_counter(), 0.0, pool.submit(client.ask, long, 1)
        for _ in stream:
            now = time.perf_counter()
            last, longest = now, max(longest, now - last)
            if reading.done():
                break
        reading.result()
    return longest


def beside_long_prompt(
    client: Client, tokens: int, seed: int | str, delay: float | None = None
) -> BesideLongPrompt:
    """The chat comes `delay` seconds after the long prompt, or else a tenth of the way through it."""
    writer, rng = PromptWriter(client), random.Random(f"{seed} long prompt")
    long, short = (writer.prompt("essay", rng, size) for size in (tokens, _SHORTEST_PROMPT))
    alone = client.stream(long, 1)

    def send(prompt: Prompt) -> Generation:
        if prompt is long:
            return client.stream(long, 1)
        time.sleep(alone.wait / 10 if delay is None else delay)
        return client.stream(short, _CHAT_TOKENS)

    shared, chat = concurrently(send, (long, short))
    pause = _longest_pause(client, short, long, max(tokens - 2 * _SHORTEST_PROMPT, _CHAT_TOKENS))
    return BesideLongPrompt(alone.prompt_tokens or tokens, alone.wait, shared.wait, chat.wait, pause)
