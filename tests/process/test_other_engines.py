"""Serving on engines that are not llama-server: a server with only the chat route, and Lucebox. Both are stand-ins."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import audio_server, lucebox
from tests.support.chat_server import chat_server
from tests.support.cli import onebit, onebit_json
from tests.support.planning import call, write_profile
from tests.support.serving import chat_body, events, serving, until
from tests.support.standin import behave, journal, standin


@pytest.fixture
def plain(tmp_path):
    binary = chat_server(tmp_path / "plain")
    line = f"{binary} --host {{host}} --port {{port}} --model {{model}} --max-ctx {{ctx}}"
    assert call("engine", "add", "plain", "--kind", "openai", "--command", line)[0] == 0
    return binary


@pytest.fixture
def luce(tmp_path):
    binary = chat_server(tmp_path / "luce", "luce_server")
    assert call("engine", "add", "luce", "--kind", "lucebox", "--binary", binary)[0] == 0
    return binary


@pytest.fixture
def three_lanes(luce, tmp_path):
    files = (lucebox.target(tmp_path), "--draft", lucebox.draft(tmp_path))
    return (*files, "--engine", "luce", "--profile", "dflash2-concurrent")


def content(answer):
    assert answer.status_code == 200, answer.text
    return answer.json()["choices"][0]["message"]["content"]


def test_a_chat_only_server_idles_and_survives_a_hang_up_a_kill_and_a_freeze(plain, tiny):
    with serving(
        tiny, "--engine", "plain", "--stall-timeout", "2", "--alias", "public", ticks=True
    ) as server:
        answer = server.chat("one two", max_tokens=3)
        assert content(answer) == "one two one "
        assert (answer.json()["model"], answer.json()["usage"]["completion_tokens"]) == ("public", 3)

        asked = len(journal(plain, "get")) + len(journal(plain, "request"))
        server.wait_ticks(10)
        assert len(journal(plain, "get")) + len(journal(plain, "request")) == asked

        with server.send_raw(chat_body("do:slow", max_tokens=4000)):
            until(lambda: journal(plain, "request")[-1]["text"] == "do:slow")
        until(lambda: journal(plain, "hang-up"))
        assert content(server.chat()) and server.model()["restarts"] == {}

        with server.stream("do:slow", max_tokens=4000) as stream:
            lines = stream.iter_lines()
            next(lines)
            os.kill(server.model()["engine_pid"], signal.SIGKILL)
            assert events("\n".join(lines))[-1]["error"]["cause"] == "killed"
        assert content(server.chat())

        os.kill(server.model()["engine_pid"], signal.SIGSTOP)
        assert server.chat().json()["error"]["cause"] == "frozen"
        assert server.chat("do:hang", max_tokens=4000).json()["error"]["cause"] == "stalled"
        assert content(server.chat())
        assert server.model()["restarts"] == {"killed": 1, "frozen": 1, "stalled": 1}

        for path in ("/v1/embeddings", "/tokenize"):
            refused = server.http.post(path, json={"input": "x"})
            assert (refused.status_code, refused.json()["error"]["type"]) == (404, "not_supported_error")


def test_a_hang_is_found_out_although_the_client_gives_up_before_a_tool_call_is_overdue(plain, tiny):
    with serving(tiny, "--engine", "plain", "--stall-timeout", "1", "--ctx-per-slot", "8k") as server:

        def replaced_after_one_more_try():
            with server.send_raw(chat_body(tools=[{}], max_tokens=None)):
                time.sleep(0.5)
            return server.model()["restarts"]

        with server.send_raw(chat_body("do:wedge", tools=[{}], max_tokens=None)):
            until(lambda: journal(plain, "request")[-1]["text"] == "do:wedge")
        assert until(replaced_after_one_more_try) == {"stalled": 1}
        assert content(server.chat())


def test_a_llama_server_and_another_kind_swap_behind_one_port(plain, tiny, tmp_path, home):
    write_profile(
        home, "a", f"model: {tiny}\nllama_server: {standin(tmp_path / 'llama')}\nparallel: 1\nctx_size: 256"
    )
    write_profile(home, "b", "model: owner/weights\nengine: plain\nmemory_size: 1G")
    with serving("--profile", "a", "--profile", "b", "--memory-budget", "1025M") as server:
        assert content(server.chat("mine", model="b", max_tokens=1)) == "mine "
        assert content(server.chat("mine", model="a")) == " four"
        assert server.model("b")["state"] == "unloaded"
        assert 'onebit_completion_tokens_total{model="b"} 1.0' in server.http.get("/metrics").text
    assert journal(plain, "request")[-1]["body"]["model"] == "owner/weights"


def test_verify_passes_on_a_chat_only_server_and_skips_what_it_cannot_do(plain, tiny):
    report = onebit_json("verify", tiny, "--engine", "plain", "--parallel", "2", "-c", "8192")
    states = {each["name"]: each["result"] for each in report["checks"]}
    assert states["isolation"] == "pass" and "skip" in states.values()


def test_luceboxs_traps_are_hidden(luce, three_lanes):
    behave(luce, says="[draft] spec decode will use AR fallback")
    with serving(*three_lanes, "--stall-timeout", "2", "--no-self-check") as server:
        until(lambda: "runs without its draft" in server.output())
        assert journal(luce, "start")[0]["env"]["LUCE_SAMPLED_VERIFY"] == "1"
        assert server.http.get("/status/json").status_code == 404

        unlimited = server.chat("word " * 4000, max_tokens=None).json()
        assert unlimited["usage"]["total_tokens"] == 4096
        assert unlimited["choices"][0]["finish_reason"] == "length"
        too_long = server.chat("word " * 4096)
        assert (too_long.status_code, too_long.json()["error"]["type"]) == (400, "exceed_context_size_error")

        with server.stream() as stream:
            assert events(stream.read().decode())[-1]["choices"][0]["finish_reason"] == "length"
        with server.stream("do:fail") as stream:
            text = stream.read().decode()
        assert events(text)[-1]["error"]["message"] == "step failed" and "[DONE]" not in text

        with server.send_raw(chat_body("do:slow", max_tokens=1000)):
            # Not the last one: after the error above, onebit sends a request of its own.
            until(lambda: any(each["text"] == "do:slow" for each in journal(luce, "request")))
        until(lambda: journal(luce, "hang-up"), 20)

        with ThreadPoolExecutor(6) as pool:
            assert all(map(content, pool.map(server.chat, ["do:slow"] * 6)))
        assert max(each["beside"].count("do:slow") for each in journal(luce, "request")) < 3
        assert server.model()["restarts"] == {}

        with server.stream("do:hang") as stream:
            assert events(stream.read().decode())[-1]["error"]["cause"] == "stalled"
        assert server.chat("do:break").status_code == 500
        until(lambda: server.model()["restarts"] == {"stalled": 1, "decode-failed": 1})
        assert content(server.chat())


def test_a_failed_load_is_named_by_luceboxs_own_line(luce, tmp_path):
    behave(luce, says="[server] unsupported model architecture 'qwen35'", exits_with=1)
    done = onebit("serve", lucebox.target(tmp_path), "--engine", "luce", "--port", "0", code=4)
    assert "engine-too-old" in done.stderr


def test_six_models_of_a_llama_swap_file_are_served_after_two_commands(tmp_path, tiny):
    binary = standin(tmp_path / "llama")
    lines = [
        f"  m{at}: {{cmd: '${{server}} -m {tiny} -c {256 * at} -np 1', aliases: [a{at}]}}"
        for at in range(1, 7)
    ]
    (file := tmp_path / "config.yaml").write_text(
        "\n".join([f"macros:\n  server: {binary} --port ${{PORT}}\nmodels:", *lines])
    )
    command = onebit("import", file).stdout.splitlines()[-1].split()
    assert command[:2] == ["onebit", "serve"] and not journal(binary, "start")
    with serving(*command[2:]) as server:
        assert [server.chat(model=f"a{at}").json()["model"] for at in range(1, 7)] == [
            f"m{at}" for at in range(1, 7)
        ]


def test_audio_reaches_a_server_under_its_own_name_and_one_that_hangs_is_replaced(home):
    line = f"{sys.executable} {audio_server.__file__} {{port}} {{model}}"
    onebit("engine", "add", "audio", "--kind", "openai", "--command", line)
    for name, purpose in (("voice", "TTS"), ("ears", "transcription")):
        write_profile(home, name, f"engine: audio\nmodel: their/{name}\npurpose: {purpose}\nstall_timeout: 1")
    with serving("--all") as server:

        def speak(text):
            return server.http.post(
                "/v1/audio/speech", json={"model": "tts-1", "input": text, "voice": "alloy"}
            )

        assert (speak("Hello").content, speak("Hello").headers["Content-Type"]) == (
            audio_server.SOUND,
            "audio/mpeg",
        )
        recording = b'\r\n--x\r\nContent-Disposition: form-data; name="model"\r\n\r\nother\xff'
        heard = server.http.post(
            "/audio/transcriptions", data={"model": "whisper-1"}, files={"file": recording}
        )
        assert heard.json() == {"text": recording.decode("latin-1")}
        assert speak("hang").json()["error"]["cause"] == "stalled"
        assert speak("Hello").status_code == 200
