"""A stand-in llama-server with a toy model, for the faults that verify, tune and qualify must catch.

`running` serves it from a thread. `program` writes it as a binary, whose faults can depend on its flags.
"""

import json
import os
import random
import re
import signal
import socket
import sys
import threading
import time
import zlib
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PIECE = re.compile(r"\s*\S{1,4}|\s+")
MARKER = re.compile(r"password is ([A-Z]{4}\d{3})")
UBATCH = 512


def is_late_system(messages, message):
    return message["role"] == "system" and any(
        m["role"] == "user" for m in messages[: messages.index(message)]
    )


class Toy:
    """Repeats a prompt's password, and otherwise writes noise that depends on the prompt."""

    def __init__(self, faults=(), slots=4, context=8192, step=0.0, chat_only=False, key=None):
        self.faults, self.slots, self.context, self.chat_only, self.key = (
            set(faults),
            slots,
            context,
            chat_only,
            key,
        )
        self.step, self.free = step, threading.Semaphore(slots)
        self.active, self.seen, self.markers, self.requests = [], [], [], []
        self.decoded, self.says_at_markers = 0, None

    def tokenize(self, text):
        return [zlib.crc32(piece.encode()) % 10**6 for piece in PIECE.findall(text)]

    def render(self, body):
        """Its chat template. A raw prompt stays as it is."""
        if "messages" not in body:
            return str(body["prompt"])
        messages = body["messages"]
        if "drops-late-system" in self.faults:
            messages = [each for each in messages if not is_late_system(messages, each)]
        return "\n".join(str(each["content"]) for each in messages)

    def rejection(self, body):
        """Gives the status and the reason for a request that it will not run."""
        late = any(is_late_system(body["messages"], each) for each in body.get("messages", ()))
        unknown = sorted(body.keys() & {"cache_prompt", "ignore_eos", "top_k", "chat_template_kwargs"})
        outcomes = {
            "error": (500, "vk::Queue::submit: ErrorDeviceLost"),
            "raises-on-late-system": late and (500, "Jinja: System message must be at the beginning."),
            "refuses-late-system": late and (400, "System message must be at the beginning."),
            "strict": unknown and (422, f"Unexpected fields: {unknown}"),
        }
        return next((outcomes[fault] for fault in self.faults if outcomes.get(fault)), None)

    def cached(self, text, wanted):
        tokens = self.tokenize(text)
        memory = self.seen[-1:] if "forgetful-cache" in self.faults else self.seen[-40:]
        shared = [len(os.path.commonprefix([tokens[:-1], each])) for each in memory]  # noqa: RUF071
        self.seen.append(tokens)
        count = max([0, *shared]) if wanted and "no-cache" not in self.faults else 0
        return len(tokens) - 1 if "greedy-cache" in self.faults and count > 50 else count

    def answer(self, text, size, cached, body):
        own = (MARKER.findall(text) or [None])[-1]
        others = [each for each in self.active if each and each != own]
        earlier = next((each for each in reversed(self.markers) if each != own), None)
        self.markers += [own] if own else []
        far = bool(own) and len(text) - text.rindex(own) > 200
        returned = len(body.get("messages", ())) > 2 and own
        warm = body.get("temperature", 0) > 0
        outcomes = {
            "nan": "GGGGGGGGGGGGGGGG",
            "one-character": "GGGGGGGGGGGGGGGG",
            "random-weights": " zq vx" if warm else "=" * 20,
            "weak": " a secret.",
            "loop": None if own else " round and round" * 40,
            "leak": others and f" {others[0]}.",
            "cached-leak": others and cached > 8 and f" {others[0]}.",
            "gap-leak": body.get("id_slot") == 3 and f" {earlier}.",
            "gap-garbage": body.get("id_slot") and " of of the",
            "crowd-garbage": others and " of of the",
            "stale-cache": cached > 100 and f" {earlier}.",
            "wrong-restore": returned and f" {earlier}.",
            "rotten-restore": returned and cached and " of of the",
            "rotten-cache": cached > 100 and " of of the",
            "long-run": size > 4096 and "////////////////////",
            "long-garbage": size > 4096 and " of of the",
            "ubatch": size > UBATCH and far and " of of the",
            "short-memory": size > 2000 and far and " a secret.",
            "trim": size > 2048 and " a secret.",
        }
        if wrong := next((outcomes[fault] for fault in self.faults if outcomes.get(fault)), None):
            return wrong
        rng = random.Random(body.get("seed") if warm else text)
        return f" {own}." if own else "".join(f" {rng.randrange(36**3):03x}"[:4] for _ in range(600))

    def drafts(self, size, sampled=False):
        if not self.faults & {"draft", "draft-deep", "draft-never", "draft-only-greedy"}:
            return {}
        none = "draft-never" in self.faults or ("draft-deep" in self.faults and size > 4000)
        none |= "draft-only-greedy" in self.faults and sampled
        return {"draft_n": 40, "draft_n_accepted": 0 if none else 30}

    def tool_message(self, body):
        call = {"name": "get_weather", "arguments": '{"city": "Paris"}'}
        if "tool-text" in self.faults or ("tool-unforced" in self.faults and body["tool_choice"] == "auto"):
            return {"content": f"<tool_call>{json.dumps(call)}</tool_call>"}
        if "tool-shy" in self.faults:
            return {"content": "It is sunny."}
        broken = {"arguments": '{"city": Paris'} if "tool-json" in self.faults else {}
        return {"content": None, "tool_calls": [{"type": "function", "function": call | broken}]}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, value, status=200):
        data = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def refused(self):
        toy, self.path = self.server.toy, self.path.partition("?")[0]
        if toy.key and self.headers.get("Authorization") != f"Bearer {toy.key}":
            self.send({"error": {"message": "Invalid API Key"}}, 401)
        elif toy.chat_only and self.path != "/v1/chat/completions":
            self.send({"error": {"message": "Not found"}}, 404)
        else:
            return False
        return True

    def do_GET(self):
        if self.refused():
            return
        toy = self.server.toy
        slot = {
            "is_processing": bool(toy.active),
            "speculative": bool(toy.drafts(0)),
            "next_token": [{"n_decoded": toy.decoded}],
        }
        routes = {
            "/health": {"status": "ok"},
            "/v1/models": {"data": [{"id": "<b>toy</b> ```|"}]},
            "/slots": [{"id": index, **slot} for index in range(toy.slots)],
            "/props": {
                "total_slots": toy.slots,
                "default_generation_settings": {"n_ctx": toy.context},
                "chat_template_caps": {"supports_tool_calls": True},
            },
        }
        self.send(
            routes.get(self.path, {"error": {"message": "Not found"}}), 200 if self.path in routes else 404
        )

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if self.refused():
            return None
        toy = self.server.toy
        if self.path == "/tokenize":
            return self.send({"tokens": toy.tokenize(body["content"])})
        if self.path == "/v1/embeddings":
            return self.embed(toy, body["input"])
        if self.path not in ("/completion", "/v1/chat/completions"):
            return self.send({"error": {"message": "Not found"}}, 404)
        toy.requests.append(body)
        if rejection := toy.rejection(body):
            return self.send({"error": {"message": rejection[1], "code": rejection[0]}}, rejection[0])
        if "tool_choice" in body:
            return self.send({"choices": [{"message": toy.tool_message(body), "finish_reason": "stop"}]})
        text = toy.render(body)
        marker = (MARKER.findall(text) or [None])[-1]
        # `at_work` is closed before an answer's end is sent, or the client's next request could find it still there.
        with toy.free, suppress(BrokenPipeError, ConnectionResetError), ExitStack() as self.at_work:
            toy.active.append(marker)
            self.at_work.callback(toy.active.remove, marker)
            return self.complete(toy, text, body, marker)

    def embed(self, toy, text):
        toy.active.append(text)
        self.await_company(toy, "mixed-vectors")
        rng = random.Random("".join(toy.active) if "mixed-vectors" in toy.faults else text)
        time.sleep(0.05)
        toy.active.remove(text)
        self.send(
            {"data": [{"embedding": [None if "nan" in toy.faults else rng.random() for _ in range(16)]}]}
        )

    def await_company(self, toy, *faults):
        """So that requests which were sent at once overlap on a busy machine too."""
        deadline = time.monotonic() + 0.3
        while toy.faults & set(faults) and len(toy.active) < 2 and time.monotonic() < deadline:
            time.sleep(0.002)

    def complete(self, toy, text, body, marker):
        size, wanted = len(toy.tokenize(text)), body.get("n_predict") or body.get("max_tokens") or 8
        cached = toy.cached(text, body.get("cache_prompt", True))
        if marker and "freezes-on-markers" in toy.faults:
            os.kill(os.getpid(), signal.SIGSTOP)
        if marker and toy.says_at_markers:
            print(toy.says_at_markers, flush=True)
        if marker and size < 100:
            self.await_company(toy, "leak", "cached-leak", "crowd-garbage")
        pieces = PIECE.findall(toy.answer(text, size, cached, body))[:wanted]
        if marker and toy.faults & {"leak", "cached-leak", "crowd-garbage"}:
            time.sleep(0.1)
        if body.get("stream") and "short" in toy.faults:
            pieces = pieces[:-2]
        size = min(size, 2048) if "trim" in toy.faults else size
        timings = {
            "cache_n": cached,
            "predicted_n": len(pieces),
            **toy.drafts(size, body.get("temperature", 0) > 0),
        }
        native = self.path == "/completion"
        final = {"stop": True, "tokens_evaluated": size, "timings": timings}
        if not native:
            says_rate = toy.drafts(size) and not body.get("stream")
            rate = {"accept_rate": timings["draft_n_accepted"] / 40} if says_rate else {}
            final = {"usage": {"prompt_tokens": size, "completion_tokens": len(pieces), **rate}}
        if body.get("n_probs"):
            top = [{"id": 1, "logprob": None if "nan" in toy.faults else -9.0}]
            final["completion_probabilities"] = [{"top_logprobs": top}]
        if body.get("stream"):
            return self.stream(toy, pieces, size - cached, native, final)
        whole = "".join(pieces)
        self.at_work.close()
        return self.send(
            final | ({"content": whole} if native else {"choices": [{"message": {"content": whole}}]})
        )

    def stream(self, toy, pieces, size, native, final):
        def event(value):
            self.wfile.write(f"data: {json.dumps(value)}\n\n".encode())

        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        due = time.monotonic() + size * toy.step / 10
        for piece in pieces:
            due += toy.step
            time.sleep(max(due - time.monotonic(), 0))
            toy.decoded += 1
            event({"content": piece} if native else {"choices": [{"delta": {"content": piece}}]})
        self.at_work.close()
        if "cut" in toy.faults:
            return
        if not native:
            event({"choices": [{"delta": {}, "finish_reason": "length"}]})
        event(final)
        if not native:
            self.wfile.write(b"data: [DONE]\n\n")


def listen(toy, path=None):
    class Server(ThreadingHTTPServer):
        address_family = socket.AF_UNIX if path else socket.AF_INET
        request_queue_size = 128

        def server_bind(self):
            self.socket.bind(self.server_address)

    server = Server(path or ("127.0.0.1", 0), Handler)
    server.toy = toy
    return server


@contextmanager
def running(*faults, path=None, **options):
    toy = Toy(faults, **options)
    with listen(toy, path) as server:
        toy.url = None if path else f"http://127.0.0.1:{server.socket.getsockname()[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield toy
        finally:
            server.shutdown()


def program(folder: Path, when=None, **behaviour) -> Path:
    """`when` maps a part of the command line to behaviour that then holds."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "llama-server"
    path.write_text(
        f"#!{sys.executable}\nimport sys\nsys.path.insert(0, {str(Path(__file__).parent)!r})\nimport faulty\n"
        f"faulty.main({behaviour!r}, {when or {}!r})\n"
    )
    path.chmod(0o755)
    return path


def main(behaviour, when):
    argv = sys.argv[1:]
    if "--host" not in argv:
        devices = "".join(f"\n  {each}" for each in behaviour.get("devices", ["(none)"]))
        return print(
            f"version: 1 (toy)\nTakes --ctx-size, --host and any other flag.\nAvailable devices:{devices}"
        )
    behaviour.pop("devices", None)
    off_hrx = behaviour.pop("off_hrx_when_batched", None)
    for words, more in when.items():
        behaviour |= more if words in " ".join(argv) else {}
    if line := behaviour.pop("dies", None):
        sys.exit(line)
    if fuse := behaviour.pop("starts_once", None):
        # Its second start under one server fails, as after a device loss.
        mark = Path(f"{fuse}.{os.getppid()}")
        if mark.exists():
            sys.exit("error: invalid argument: --device")
        mark.touch()
    slots, total = (int(argv[argv.index(name) + 1]) for name in ("-np", "-c"))
    toy = Toy(slots=slots, context=total // slots, **behaviour)
    # The warm-up's graph comes first. Later ones are reported only on request.
    if off_hrx and "-lv" in argv and (level := os.environ.get("GGML_HRX_REPORT")):
        print("placement_observer: placement: 512 nodes, 0 off HRX (none), 1 graph splits", flush=True)
        if level == "2":
            toy.says_at_markers = (
                f"placement: 512 nodes, {off_hrx} off HRX (MUL_MAT x {off_hrx}), 3 graph splits"
            )
    return listen(toy, argv[argv.index("--host") + 1]).serve_forever()
