"""The converter's models, judged by what the real engine makes of them."""

import json
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import pytest

from onebit.config.folders import socket_dir
from scripts import convert

NEAR_TIE = 0.3
"""In nats. On a Xeon, one of the expected tokens comes second by 0.06."""


@contextmanager
def running(engine, model, *args):
    socket = socket_dir() / "engine.sock"
    argv = [engine, "-m", model, "--host", socket, "-t", "1", "-np", "1", "-c", "512", *args]
    process = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    transport = httpx.HTTPTransport(uds=str(socket))
    try:
        with httpx.Client(transport=transport, base_url="http://engine", timeout=120) as client:
            deadline = time.monotonic() + 120
            while True:
                assert process.poll() is None and time.monotonic() < deadline
                with suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.05)
            yield client
    finally:
        process.kill()
        process.wait()


def test_the_chat_model_answers_as_llama_cpps_own_conversion_does(engine, model):
    """Each token is asked for apart, since CPUs round differently and so decide a near tie differently."""
    question = {"role": "user", "content": "What is the capital of France?"}
    answer = "The capital of France is Paris. It is a city that has been a beacon of culture, art"
    with running(engine, model, "--jinja") as client:

        def tokens(text):
            return client.post("/tokenize", json={"content": text}).json()["tokens"]

        prompt = tokens(client.post("/apply-template", json={"messages": [question]}).json()["prompt"])
        for token in tokens(answer):
            body = {"prompt": prompt, "n_predict": 1, "n_probs": 5}
            (step,) = client.post("/completion", json=body).json()["completion_probabilities"]
            logprobs = {each["id"]: each["logprob"] for each in step["top_logprobs"]}
            assert logprobs.get(token, -np.inf) > max(logprobs.values()) - NEAR_TIE, step
            prompt.append(token)


def test_the_embedding_model_puts_like_sentences_together(engine, embedding_model):
    texts = ["A man is eating food.", "Someone has a meal.", "Interest rates rose sharply."]
    with running(engine, embedding_model, "--embedding") as client:
        data = client.post("/v1/embeddings", json={"input": texts}).json()["data"]
        tokens = client.post("/tokenize", json={"content": "Hello world", "add_special": True}).json()
    eating, meal, rates = (np.array(each["embedding"]) for each in data)
    assert tokens["tokens"] == [101, 7592, 2088, 102]
    assert eating.shape == (384,)
    assert eating @ meal > 0.45 and eating @ rates < 0.2


def test_another_architecture_is_refused_and_leaves_no_file(tmp_path: Path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "t5"}))
    with pytest.raises(SystemExit, match="t5 model"):
        convert.convert(tmp_path, tmp_path / "out" / "t5.gguf", "t5")
    assert not (tmp_path / "out").exists()
