"""What one key's flood, or its large batch, costs another key's single request."""

import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

import httpx

from onebit.config import keys
from scripts import testbed
from scripts.bench.rig import Rig, onebit, report, running

_FLOOD, _TEXTS, _ROUNDS = 200, 2000, 3


def _seconds(http: httpx.Client, path: str, key: str, body: dict[str, object]) -> float:
    began = time.monotonic()
    http.post(path, json=body, headers={"X-Api-Key": key}).raise_for_status()
    return time.monotonic() - began


def _one_beside_many(
    command: list[str], path: str, many: list[dict], one: dict
) -> tuple[float, float, float]:
    """The seconds of the one alone, of the one a second after the many, and of the many."""
    first, second = (keys.add(os.urandom(4).hex(), admin=False, models=()) for _ in range(2))
    limits = httpx.Limits(max_connections=None)
    with (
        running(command) as front,
        httpx.Client(
            base_url=f"http://127.0.0.1:{front.port}", timeout=900, limits=limits, trust_env=False
        ) as http,
        ThreadPoolExecutor(len(many)) as pool,
    ):
        ask = partial(_seconds, http, path)
        alone, flood = ask(second, one), pool.map(partial(ask, first), many)
        time.sleep(1)
        return alone, ask(second, one), max(flood)


def run(rig: Rig) -> None:
    options = ("--llama-server", rig.engine, "--device", "cpu", "--threads", 1, "--no-self-check")
    texts = [
        f"Note {at}: the spare key is under the mat, and the bins go out on Monday." for at in range(_TEXTS)
    ]
    chats = [
        {"messages": [{"role": "user", "content": each}], "max_tokens": 8} for each in texts[: _FLOOD + 1]
    ]
    embedding = ("/v1/embeddings", [{"input": texts}], {"input": texts[0]})
    arms = {
        f"{_FLOOD} chats": (
            onebit("serve", rig.model, *options),
            "/v1/chat/completions",
            chats[1:],
            chats[0],
        ),
        f"{_TEXTS} texts, in parts": (onebit("serve", testbed.embedding_model(), *options), *embedding),
        f"{_TEXTS} texts, whole": (
            onebit("serve", testbed.embedding_model(), *options, "--max-pause", 0),
            *embedding,
        ),
    }
    with patch.dict(os.environ, ONEBIT_HOME=str(rig.folder / "with-keys")):
        rounds = [{name: _one_beside_many(*arm) for name, arm in arms.items()} for _ in range(_ROUNDS)]
    for name in arms:
        alone, beside, many = map(statistics.median, zip(*(each[name] for each in rounds), strict=True))
        report(name, f"{many:.1f} s; another key's request {beside:.2f} s, and {alone:.2f} s alone")
