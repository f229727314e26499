"""A scripted llama-server, for faults and for hardware that the test machine lacks.

Its behaviour is a JSON file that it reads anew at each step, so a test can change it while it runs. It appends
what happens to it to a journal. A prompt of `do:WORD` picks a behaviour for that one request. Streams
have the events of the API that was called: OpenAI's chat, Responses or Anthropic's.
"""

import json
import os
import select
import signal
import socketserver
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

HRX = "HRX0: AMD Radeon 8060S Graphics (gfx1151) (126976 MiB, 126976 MiB free)"
HALO = "Vulkan0: AMD Radeon 8060S Graphics (RADV STRIX_HALO) (128505 MiB, 89217 MiB free)"


def standin(folder, **behaviour):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    binary = folder / "llama-server"
    source = f"import runpy; runpy.run_path({__file__!r}, {{'FOLDER': {str(folder)!r}}}, '__main__')"
    binary.write_text(f"#!{sys.executable} -S\n{source}\n")
    binary.chmod(0o755)
    behave(binary, **behaviour)
    return binary


def behave(binary, **behaviour):
    draft = binary.with_name("behaviour.tmp")
    draft.write_text(json.dumps(behaviour))
    draft.replace(binary.with_name("behaviour.json"))


def journal(binary, event):
    path = binary.with_name("journal")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [entry for entry in map(json.loads, lines) if entry["event"] == event]


def _behaviour():
    return json.loads(Path(globals()["FOLDER"], "behaviour.json").read_text())


def _note(event, **more):
    with Path(globals()["FOLDER"], "journal").open("a") as file:
        file.write(json.dumps({"event": event, "time": time.monotonic(), "pid": os.getpid(), **more}) + "\n")


def _option(name, default=None):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else default


SLOTS = {}
LEAKED = []
STATE = {"loaded": False, "lost": False}
LOST = "decode() failed: vk::Queue::submit: ErrorDeviceLost"


def _framed(event):
    return f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()


def _delta(text, at):
    return {
        "choices": [{"index": 0, "delta": {"content": text} | ({} if at else {"role": "assistant"})}],
        "own": at,
    }


class HungUpError(Exception):
    pass


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self, status, document):
        data = document.encode() if isinstance(document, str) else json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def chunk(self, data):
        if not select.select([], [self.connection], [], 1)[1]:
            _note("blocked")
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def pause(self, seconds):
        if select.select([self.connection], [], [], seconds)[0]:
            raise HungUpError

    def do_GET(self):
        if self.headers.get("Upgrade"):
            self.echo_websocket()
        elif not STATE["loaded"]:
            self.answer(503, {"error": {"code": 503, "message": "Loading model"}})
        elif self.path == "/health":
            self.answer(200, {"status": "ok"})
        elif self.path.startswith("/slots"):
            self.answer(200, list(SLOTS.values()))
        elif self.path == "/metrics":
            self.answer(200, "# TYPE llamacpp:n_decode_total counter\nllamacpp:n_decode_total 1\n")
        else:
            self.answer(404, {"error": {"code": 404, "message": "File Not Found"}})

    def echo_websocket(self):
        import base64
        import hashlib

        key = (self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11").encode()
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(hashlib.sha1(key).digest()).decode())
        self.end_headers()
        self.close_connection = True
        while len(head := self.rfile.read(6)) == 6:
            payload = bytes(byte ^ head[2 + at % 4] for at, byte in enumerate(self.rfile.read(head[1] & 127)))
            self.wfile.write(bytes([head[0], len(payload)]) + payload)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = str(
            body["messages"][-1]["content"]
            if "messages" in body
            else body.get("prompt") or body.get("input", "")
        )
        if self.path.endswith(("input_tokens", "count_tokens")):
            return self.answer(200, {"input_tokens": len(text.split())})
        if self.path == "/infill" and "{prefix}" in body.values():
            return self.answer(
                501, {"error": {"code": 501, "message": "Infill is not supported by this model"}}
            )
        if self.path == "/tokenize":
            return self.answer(200, {"tokens": list(range(len(body["content"].split())))})
        own = self.path == "/completion"
        how = {"do": text[3:].split()[0] if text.startswith("do:") else "", **({} if own else _behaviour())}
        _note(
            "probe" if own else "request",
            text=text[:60],
            headers=dict(self.headers),
            path=self.path,
            keys=list(body),
        )
        if how["do"] == "leak":
            LEAKED.append(b"x" * (int(text.split()[1]) << 20))
        if own and "id_slot" in body and (name := _behaviour().get("signal_in_self_check")):
            os.kill(os.getpid(), getattr(signal, name))
        STATE["lost"] |= how["do"] == "lose"
        if STATE["lost"] or how["do"] == "echo-error" or (own and _behaviour().get("warm_up_fails")):
            return self.answer(500, {"error": {"code": 500, "message": LOST, "type": "server_error"}})
        slot = {"is_processing": True, "id_task": time.monotonic_ns(), "next_token": [{"n_decoded": 0}]}
        SLOTS[id(slot)] = slot
        try:
            self.generate(body, text, how, slot)
        except (HungUpError, OSError):
            _note("hang-up", text=text[:60])
            time.sleep(how.get("linger", 0))
            self.close_connection = True
        finally:
            _note("idle", text=text[:60])
            del SLOTS[id(slot)]

    def generate(self, body, text, how, slot):
        streams, count = body.get("stream"), body.get("n_predict", body.get("max_tokens", 4))
        self.pause(3600 if how["do"] == "hang" else how.get("prefill", 0))
        if streams:
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
        for at in range(count):
            while at == 2 and how["do"] == "wait" and not _behaviour().get("go_on"):
                self.pause(0.02)
            if at == 2 and self.misbehave(how["do"]):
                return
            slot["next_token"][0]["n_decoded"] += 1
            if streams:
                event = _framed(_delta("🙂" * how.get("width", 1), at))
                cut = event.index("🙂".encode()) + 2
                for piece in (event[:cut], event[cut:]):
                    self.chunk(piece)
                    self.pause(how.get("gap", 0) / 2)
            else:
                self.pause(how.get("gap", 0))
        timings = {
            "prompt_n": len(text.split()),
            "predicted_n": count,
            "predicted_ms": 10,
            **({"prompt_n": 8, "prompt_ms": 1} if self.path == "/completion" else {}),
            **body.get("timings_are", {}),
        }
        end = {"model": _option("--alias"), "content": " four", "timings": timings}
        if streams:
            self.chunk(_framed({"choices": [], **end}) + b"data: [DONE]\n\n")
            self.chunk(b"")
            self.close_connection = True
        else:
            self.answer(200, {"choices": [{"message": {"content": " four"}, "text": " four"}], **end})

    def misbehave(self, word):
        if word == "assert":
            self.chunk(b'data: {"half')
            print("ggml.c:12: GGML_ASSERT(ne00 == ne10) failed", flush=True)
            os.abort()
        if word == "stall":
            time.sleep(3600)
        if word == "fail-mid":
            error = {"code": 500, "message": "Compute error.", "type": "server_error"}
            self.chunk(_framed({"error": error}))
        if word in ("fail-mid", "end-early"):
            self.chunk(b"")
            return True
        return False


class Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 1024

    def handle_error(self, *_):
        pass


def _terminate(*_):
    time.sleep(_behaviour().get("exit_seconds", 0))
    _note("exit")
    os._exit(0)


def _main():
    how = _behaviour()
    if "--help" in sys.argv or "--version" in sys.argv:
        return print("version: 1 (stand-in)\nTakes --ctx-size, --host and any other flag.")
    if "--list-devices" in sys.argv:
        is_up = not how.get("late_devices") or journal(Path(globals()["FOLDER"], "llama-server"), "listed")
        devices = how.get("devices", []) if is_up else []
        _note("listed")
        return print("Available devices:", *(f"  {each}" for each in devices or ["(none)"]), sep="\n")
    _note("start", argv=sys.argv[1:], env=dict(os.environ))
    signal.signal(signal.SIGTERM, signal.SIG_IGN if how.get("ignore_term") else _terminate)
    server = Server(_option("--host"), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    time.sleep(how.get("load", 0))
    while _behaviour().get("never_loads_with") in sys.argv:
        time.sleep(0.02)
    if "dies_with" in how and how.get("dies_if", sys.argv[1]) in sys.argv:
        sys.exit(how["dies_with"])
    STATE["loaded"] = True
    while True:
        time.sleep(how.get("chatter", 3600))
        print("chatter " * 200, flush=True)


if __name__ == "__main__":
    _main()
