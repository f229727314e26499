"""Transcription and speech: Whisper's tiny model on real speech, and the pin's routes on random weights."""

import os
import shutil
import signal
import wave
from io import BytesIO

import openai

from scripts import testbed
from tests.support import sound, tiny_models
from tests.support.cli import onebit_json
from tests.support.planning import plan, refusal, write_profile
from tests.support.programs import needed
from tests.support.serving import serving

QUESTION = "Good morning, what is the weather like today? "
TRANSCRIBE = "/v1/audio/transcriptions"


def test_an_imported_whisper_entry_transcribes_speech_and_is_replaced_when_it_freezes(engine, home, tmp_path):
    needed("espeak-ng")
    command = (
        f"{testbed.whisper_server()} --host 127.0.0.1 --port ${{PORT}} -m {testbed.whisper_model()}"
        " -t 1 -ac 384 -nfa"  # This build has no AVX, and is slow without these.
        ' --request-path /v1/audio/transcriptions --inference-path ""'
    )
    (file := tmp_path / "config.yaml").write_text(f"models:\n  whisper:\n    ttl: 600\n    cmd: {command}\n")
    assert onebit_json("import", file, "--dry-run")["models"][0]["result"] == "moved"
    assert not list(home.rglob("*whisper*"))
    assert [onebit_json("import", file)["models"][0]["result"] for _ in range(2)] == ["moved", "unchanged"]
    assert plan("--profile", "whisper")["warnings"] == []
    write_profile(
        home, "chat", f"model: {tiny_models.model()}\nllama_server: {engine}\ndevice: cpu\nctx_size: 1k"
    )
    recording = ("order.wav", sound.spoken(QUESTION))
    with serving("--all", "--stall-timeout", "3") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        heard = client.audio.transcriptions.create(model="whisper-1", file=recording).text
        assert "the weather" in heard.lower()
        assert server.chat(model="whisper").status_code == 400
        # It takes longer than the stall timeout, with no sign of progress.
        long = sound.spoken(QUESTION * 12)
        assert "weather" in server.http.post(TRANSCRIBE, files={"file": long}).json()["text"]
        assert not server.model("whisper")["restarts"]

        os.kill(server.model("whisper")["engine_pid"], signal.SIGSTOP)
        assert server.http.post(TRANSCRIBE, files={"file": recording}).json()["error"]["cause"] == "frozen"
        assert server.http.post(TRANSCRIBE, files={"file": recording}).json()["text"] == heard
    assert onebit_json("verify", "--profile", "whisper")["passed"]


def test_the_pins_own_models_are_told_by_their_files_and_serve_their_routes(engine, home, tmp_path):
    (home / "config.yaml").write_text(f"llama_server: {engine}\ndevice: cpu\nthreads: 1\n")
    for folder in (speaking := tmp_path / "speaking", hearing := tmp_path / "hearing"):
        folder.mkdir()
    shutil.copy(sound.vocoder(), speaking)
    shutil.copy(sound.listener(), hearing)
    write_profile(home, "voice", f"model: {sound.speaker(speaking)}\nargs: -n 6")
    write_profile(
        home, "ears", f"model: {shutil.copy(tiny_models.model(), hearing / 'tiny-ASR.gguf')}\nargs: -n 6"
    )
    write_profile(home, "chat", f"model: {tiny_models.model()}\nctx_size: 1k")
    assert "--mmproj" in refusal(2, "--profile", "chat", "--purpose", "speech")
    with serving("--profile", "voice", "--profile", "ears", "--profile", "chat") as server:
        assert [each["plan"]["mode"] for each in server.status()["models"]] == [
            "speech",
            "transcription",
            "chat",
        ]
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        spoken = client.audio.speech.create(model="tts-1", voice="alloy", input="the light is on")
        assert spoken.response.headers["X-Onebit-Adapted"] == "default-voice"
        with wave.open(BytesIO(spoken.content)) as played:
            assert played.getnframes() > 1000
        for _ in range(2):
            assert client.audio.transcriptions.create(model="whisper-1", file=("a.wav", spoken.content)).text
        records = server.http.get("/onebit/requests").json()["requests"]
        assert [(each["model"], each["reused_tokens"] or 0) for each in records] == [
            ("voice", 0),
            ("ears", 0),
            ("ears", 0),
        ]
        refused = server.http.post("/v1/audio/speech", json={"model": "chat", "input": "a"})
        assert refused.status_code == 400 and "purpose: speech" in refused.text
    assert all(onebit_json("verify", "--profile", name)["passed"] for name in ("voice", "ears"))
