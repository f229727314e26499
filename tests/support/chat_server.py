"""A scripted chat server on a TCP port. Under Lucebox's names, it has that server's flags, routes and traps.

It shares the behaviour file and the journal of `standin`. A last message of `do:WORD` picks a fault. A token is a
word, and the model repeats the words of the last message for as long as it may.
"""

import json
import os
import select
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

LUCEBOX_FLAGS = (
    "--host --port --no-cors --target-device --draft-device --max-concurrency --max-ctx --kv-pool-tokens --draft "
    "--draft-block-size --draft-swa --cache-type-k --cache-type-v --model-name --default-max-tokens --chunk"
)
PROGRAM = Path(sys.argv[0])
IS_LUCEBOX = PROGRAM.name in ("luce_server", "dflash_server")
PREFIX = "LUCE_" if PROGRAM.name == "luce_server" else "DFLASH_"
RUNNING = {}
"""The text of each request that has tokens left to write."""
BROKEN = threading.Event()
WEDGED = threading.Event()
"""Once set, every request hangs."""


def chat_server(folder, name="chat-server", **behaviour):
    binary = Path(folder, name)
    binary.parent.mkdir(parents=True, exist_ok=True)
    binary.write_text(
        f"#!{sys.executable} -S\nexec(compile(open({__file__!r}).read(), 'stand-in', 'exec'))\n"
    )
    binary.chmod(0o755)
    binary.with_name("behaviour.json").write_text(json.dumps(behaviour))
    return binary


def _behaviour():
    return json.loads(PROGRAM.with_name("behaviour.json").read_text())


def _note(event, **more):
    with PROGRAM.with_name("journal").open("a") as file:
        file.write(json.dumps({"event": event, "pid": os.getpid(), **more}) + "\n")


def _option(name, default=None):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else default


def _text(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)


class Handler(BaseHTTPRequestHandler):
    """HTTP/1.0: one request a connection, and a stream ends by closing."""

    def log_message(self, *_):
        pass

    def answer(self, status, document):
        data = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def event(self, document):
        data = document if isinstance(document, str) else json.dumps(document)
        self.wfile.write(f"data: {data}\n\n".replace("\n", "\n" if IS_LUCEBOX else "\r\n").encode())

    def pause(self, seconds, streams):
        """An orderly close cancels only a stream. A reset cancels any request."""
        if select.select([self.connection], [], [], seconds)[0] and not self.connection.recv(1):
            if streams:
                raise ConnectionError
            time.sleep(seconds)

    def do_GET(self):
        _note("get", path=self.path)
        if IS_LUCEBOX and self.path in ("/health", "/v1/models", "/props", "/status/json"):
            return self.answer(200, {"status": "ok", "running": "another client's text"})
        return self.answer(404, {"detail": "Not Found"})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/chat/completions":
            return self.answer(404, {"detail": "Not Found"})
        text = _text(body["messages"][-1])
        _note("request", text=text[:60], body=body | {"messages": None}, beside=list(RUNNING.values()))
        prompt = 3 + sum(len(_text(each).split()) for each in body["messages"])
        limit, context = (
            body.get("max_tokens", 32768 if IS_LUCEBOX else 16),
            int(_option("--max-ctx", 1 << 30)),
        )
        if prompt + limit > context:
            message = (
                f"This model's maximum context length is {context} tokens. However, you requested "
                f"{prompt + limit} tokens ({prompt} in the messages, {limit} in the completion)."
            )
            return self.answer(400, {"error": {"message": message}})
        if not IS_LUCEBOX and body.get("model") != _option("--model"):
            return self.answer(404, {"detail": "There is no such model."})
        RUNNING[self] = text[:60]
        try:
            return self.generate(body, text, prompt, limit)
        except OSError:
            RUNNING.pop(self, None)
            return _note("hang-up", text=text[:60])
        finally:
            RUNNING.pop(self, None)

    def generate(self, body, text, prompt, limit):
        fault, streams = text[3:].split()[0] if text.startswith("do:") else "", body.get("stream")
        words = [f"{word} " for word in (text.split() or ["."]) * limit][:limit]
        head = {"id": "chatcmpl-1", "model": body.get("model"), "object": "chat.completion.chunk"}
        if streams:
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            self.event(head | {"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]})
        if fault == "break":
            BROKEN.set()
            print("[parallel] engine step failed: hipErrorLaunchFailure", file=sys.stderr, flush=True)
        for at, word in enumerate(words):
            if fault == "wedge":
                WEDGED.set()
            while WEDGED.is_set() or (fault == "hang" and at == 2):
                self.wfile.write(b": keep-alive\n\n" if streams else b"")
                self.pause(0.1, streams)
            if BROKEN.is_set() or (fault == "fail" and at == 2):
                if not streams:
                    return self.answer(500, {"error": {"message": "step failed"}})
                self.event({"id": "chatcmpl-1", "error": {"message": "step failed"}})
                return self.event("[DONE]")
            self.pause(0.05 if fault == "slow" else _behaviour().get("gap", 0), streams)
            if streams:
                self.event(head | {"choices": [{"index": 0, "delta": {"content": word}}]})
        del RUNNING[self]
        usage = {"prompt_tokens": prompt, "completion_tokens": limit, "total_tokens": prompt + limit}
        if cached := _behaviour().get("cached"):
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        if IS_LUCEBOX:
            usage["timings"] = {"prefill_ms": 1.0, "decode_ms": 2.0 * limit, "cached_prefix_tokens": 0}
        end = {"index": 0, "finish_reason": "stop" if IS_LUCEBOX and streams else "length"}
        if not streams:
            is_greedy = not body.get("temperature")
            drafts = _option("--draft") and (is_greedy or os.environ.get(f"{PREFIX}SAMPLED_VERIFY") == "1")
            message = {"role": "assistant", "content": "".join(words)}
            usage |= {"accept_rate": 0.5 if drafts else 0.0} if IS_LUCEBOX else {}
            whole = {"object": "chat.completion", "choices": [end | {"message": message}], "usage": usage}
            return self.answer(200, head | whole)
        self.event(head | {"choices": [end | {"delta": {}}]})
        if IS_LUCEBOX or body.get("stream_options", {}).get("include_usage"):
            self.event(head | {"choices": [], "usage": usage})
        return self.event("[DONE]")


def _check_lucebox_flags(how):
    flags = [each for each in LUCEBOX_FLAGS.split() if each not in how.get("lacks", ())]
    unknown = [word for word in sys.argv[2:] if word.startswith("--") and word not in flags]
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        print(f"Usage: {PROGRAM} <model.gguf> [options]", *flags, sep="\n  ", file=sys.stderr)
    elif unknown:
        print(f"[server] unknown option: {unknown[0]}", file=sys.stderr)
    elif "--kv-pool-tokens" in sys.argv and _option("--max-concurrency", "1") == "1":
        print("--kv-pool-tokens requires --max-concurrency", file=sys.stderr)
    else:
        return
    sys.exit(2)


def _main():
    how = _behaviour()
    if IS_LUCEBOX:
        _check_lucebox_flags(how)
    _note("start", argv=sys.argv[1:], env=dict(os.environ))
    print(how.get("says", "Loading."), file=sys.stderr, flush=True)
    if "exits_with" in how:
        sys.exit(how["exits_with"])
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer((_option("--host"), int(_option("--port"))), Handler).serve_forever()


if __name__ == "__main__":
    _main()
