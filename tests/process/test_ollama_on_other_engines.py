"""Ollama's API and presets in front of a stand-in that has only the chat route."""

import ollama
import pytest

from tests.support.chat_server import chat_server
from tests.support.planning import call, write_profile
from tests.support.serving import serving


def test_ollamas_client_and_a_preset_work_on_a_chat_only_server(tmp_path, home, tiny):
    line = f"{chat_server(tmp_path / 'plain')} --host {{host}} --port {{port}} --model {{model}}"
    assert call("engine", "add", "plain", "--kind", "openai", "--command", line)[0] == 0
    write_profile(home, "p", "presets: {short: {force: {max_tokens: 2}}}")
    with serving(tiny, "--profile", "p", "--engine", "plain", "--no-self-check") as server:
        client, asked = ollama.Client(server.url), [{"role": "user", "content": "Hello"}]
        whole = client.chat("any", asked, options={"num_predict": 3})
        *pieces, last = client.chat("any", asked, options={"num_predict": 3}, stream=True)
        assert "".join(each.message.content for each in pieces) == whole.message.content != ""
        assert (last.done, last.eval_count, whole.eval_count) == (True, 3, 3)
        assert client.chat("short", asked, options={"num_predict": 3}).eval_count == 2
        assert "short:latest" in [each.model for each in client.list().models]
        with pytest.raises(ollama.ResponseError):
            client.generate("any", "Hello", raw=True)
