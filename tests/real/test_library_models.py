"""The library's models on the real engine: one of Ollama's, images, and one that is in use."""

import base64
import struct

from tests.support import ollama_store, tiny_models
from tests.support.cli import onebit
from tests.support.serving import serving

# A bitmap of one white pixel.
PICTURE = b"BM" + struct.pack("<IIIIiiHH24x", 58, 0, 54, 40, 1, 1, 1, 24) + b"\xff\xff\xff\0"


def about(url):
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]


def test_an_ollama_model_answers_under_its_name_with_its_projector(engine):
    ollama_store.add("seer/latest", model=tiny_models.model(), projector=tiny_models.projector())
    with serving("seer", "--llama-server", engine, "--threads", 1, "-c", 2048, "-np", 1) as server:
        answer = server.chat(
            about(f"data:image/bmp;base64,{base64.b64encode(PICTURE).decode()}"), max_tokens=4
        )
        assert (answer.status_code, answer.json().get("model")) == (200, "seer:latest"), answer.text
        # The engine's build has no TLS. The address is the server's own, in case it ever tries to connect.
        refused = server.chat(about(f"https://127.0.0.1:{server.http.base_url.port}/a.png"))
        assert refused.status_code == 400 and "data: URL" in refused.json()["error"]["message"]


def test_a_model_that_is_being_served_is_not_removed(engine, home):
    (home / "models").mkdir()
    (model := home / "models/mine.gguf").write_bytes(tiny_models.model().read_bytes())
    with serving("mine", "--llama-server", engine, "--threads", 1, "-c", 512, "-np", 1):
        assert "onebit stop" in onebit("models", "remove", "mine", "--yes", code=5).stderr
    assert model.exists()
