"""The dashboard's own files in a browser, on scripted answers."""

import mimetypes
from pathlib import Path
from urllib.parse import urlsplit

from playwright.sync_api import expect

import onebit.gateway
from onebit.gateway.records import Record

STATIC = Path(onebit.gateway.__file__).parent / "static"
MARKUP = '<img src="x"><b>bold</b> & "quotes"'
GIB = 1 << 30
USED = {
    "key": MARKUP,
    "day": "a",
    "model": MARKUP,
    "requests": 2,
    "prompt_tokens": 123_456_489,
    "completion_tokens": 300,
}


def model_entry(name, state, **changes):
    reason = {"target": "-np", "value": "4", "source": MARKUP, "why": MARKUP}
    plan = {"mode": "chat", "argv": ["llama-server"], "env": {"A": None}, "reasons": [reason]}
    entry = {
        "name": name,
        "aliases": [],
        "profile": None,
        "state": state,
        "detail": "",
        "load_progress": None,
        "command": "env -u A llama-server 'a b'",
    }
    entry |= {"device": "vulkan", "slots": 4, "busy": 0, "queued": 0, "ctx_per_slot": 65536, "requests": 0}
    entry |= {"restarts": {}, "last_failure": None, "warnings": [], "recent": [], "acceptance": []}
    return entry | {"plan": plan | {"memory": {"total_bytes": 20 * GIB}}} | changes


def scripted_status():
    recent = [{"time": 1e9, "ttft_seconds": 0.25, "tokens_per_second": rate} for rate in (40, None, 50, 90)]
    depths = [("0-1k", 200, 150), ("1k-4k", 100, 60), ("4k-16k", 80, 0), ("16k+", 0, 0)]
    models = [
        model_entry(
            "org/Model-GGUF:UD-Q4_K_XL" + "x" * 40,
            "ready",
            busy=3,
            queued=7,
            recent=recent,
            restarts={"stall": 2},
            acceptance=[dict(zip(("depth", "drafted", "accepted"), each, strict=True)) for each in depths],
            warnings=[{"id": "w", "message": MARKUP, "hint": "Use `-c 32k`."}],
        ),
        model_entry("big", "loading", load_progress=0.42),
        model_entry(MARKUP, "failed", last_failure={"message": "Device lost.", "line": MARKUP, "hint": ""}),
    ]
    slots = [
        {"slot": 0, "busy": True, "conversation": "a1b2", "turns": 3, "tokens": 16384, "idle_seconds": 0},
        {"slot": 1, "busy": False, "conversation": None, "turns": 0, "tokens": 0, "idle_seconds": None},
    ]
    parked = {"conversation": "c3d4", "shared_start": True, "turns": 0, "tokens": 900, "bytes": GIB}
    cache = {"slots": slots, "parked": [parked | {"place": "disk", "idle_seconds": 130}], "parked_bytes": GIB}
    models[0]["cache"] = cache | {
        "parked_limit_bytes": 4 * GIB,
        "reused_tokens": 50_000,
        "saved_seconds": 450,
    }
    held = {"resident_bytes": GIB, "planned_host_bytes": 3 * GIB, "leaking": True, "replacements": 1}
    models[0]["held"] = held | {"gpu_bytes": 25 * GIB, "planned_gpu_bytes": 20 * GIB}
    sizes = {"total_bytes": 120 * GIB, "capacity_bytes": 116 * GIB}
    pools = [
        {"name": "GTT", **sizes, "planned_bytes": 60 * GIB, "used_bytes": 30 * GIB},
        {"name": "worker", "capacity_bytes": None, "planned_bytes": 0, "used_bytes": None},
    ]
    memory = {"available_bytes": None, "pools": pools}
    return {"version": "1", "uptime_seconds": 4000, "ready": True, "memory": memory, "models": models}


def scripted_requests():
    common = Record(path="/v1/messages", client="192.168.1.7", program=MARKUP, model="big").to_json()
    times = {
        "total_seconds": 10,
        "load_seconds": 1,
        "prepare_seconds": 0,
        "queue_seconds": 2,
        "prefill_seconds": 3,
        "decode_seconds": 4,
    }
    tokens = {"computed_tokens": 1200, "reused_tokens": 13000, "written_tokens": 90}
    failed = common | {"id": "ab-1", "number": 1, "status": 502, "outcome": "failed", "cause": "It died."}
    good = [
        common | times | tokens | {"id": f"ab-{n}", "number": n, "status": 200, "outcome": "ok"}
        for n in range(2, 32)
    ]
    return {"requests": [failed, *good], "running": []}


def script(page, origin="http://localhost"):
    """Answer every request from the returned table, which a test may change. None is a dead server."""
    answers = {
        "/onebit/status": {"json": scripted_status()},
        "/onebit/usage": {
            "json": {"key": MARKUP, "admin": True, "started": 1, "today": "a", "usage": [USED]}
        },
        "/onebit/requests": {"json": scripted_requests()},
        "/onebit/log": {"json": {"lines": [MARKUP, "b"]}},
    }

    def answer(route):
        path = urlsplit(route.request.url).path
        if path in answers:
            return route.fulfill(**answers[path]) if answers[path] else route.abort()
        file = STATIC / (path.rpartition("/")[2] or "index.html")
        policy = {"Content-Security-Policy": "default-src 'self'"}
        return route.fulfill(path=file, content_type=mimetypes.guess_type(file)[0], headers=policy)

    page.route("**/*", answer)
    page.goto(f"{origin}/onebit/")
    expect(page.locator("article")).to_have_count(3)
    return answers


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    return page.locator(".message.assistant").last


def wait_polls(page, count=2):
    for _ in range(count):
        with page.expect_response("**/status"):
            pass
