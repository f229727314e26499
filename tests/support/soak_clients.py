"""The soak's clients. Each request is answered in full by the model that it named, or fails explicitly."""

import json
import random
import re
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress

from onebit.config import keys
from tests.support.serving import events

ECHO = "echo"
"""The model of the other kind. It repeats its prompt, and so its marker."""
EXTRA = "extra"
"""The model that reloads add and remove."""
NAMES = ("plain", "plain", "plain", "hybrid", "hybrid", ECHO, ECHO, EXTRA)
_ROUTE = "/v1/chat/completions"
_ENGINE_FAULTS = ("killed", "frozen", "stalled", "stopped")
_WORDS = "the of and to in is that it for on with as at by from".split()
_RETRIES = 3
_CONVERSATIONS, _MOST_TURNS = 2, 5
_KEYS = ("ann", "bob", "cat")
_MARKER_TOKENS = 24
"""Enough for what two prompts share when they differ from their markers on."""


def _refusal(name, status, error):
    """Names an explicit failure that the soak's faults explain. Any other raises."""
    if error.get("cause") in _ENGINE_FAULTS:
        return f"failed: {error['cause']}"
    if name == EXTRA and (status == 404 or re.search("not served|no longer served", error["message"])):
        return "failed: not served"
    if status == 503 and "connections at once" in error["message"]:
        return "failed: too many connections"
    raise AssertionError(f"{name}: {status} {error}")


def _read(text, streamed):
    """Gives the documents of an answer, and its text."""
    documents = events(text) if streamed else [json.loads(text)]
    choices = [choice for each in documents for choice in each.get("choices", ())]
    return documents, "".join(
        (each.get("delta") or each.get("message") or {}).get("content") or "" for each in choices
    )


class Clients:
    def __init__(self, server, seed):
        self._server, self._seed = server, seed
        self._histories, self._lock = defaultdict(list), threading.Lock()
        self._secrets = {name: keys.add(name, admin=False, models=()) for name in _KEYS}
        self._latest, self._copied, self._sent_by, self._answered = (None, None), set(), {}, Counter()
        self.copies = 0
        """Requests that were another key's word for word."""
        self.answers = []
        """The body and the text of each answer from a real engine."""

    def _body(self, chance, marker, key):
        name = chance.choice(NAMES)
        conversation = (key, name, chance.randrange(_CONVERSATIONS)) if chance.random() < 0.6 else None
        words = " ".join(chance.choices(_WORDS, k=chance.choice([2, 20, 20, 90])))
        with self._lock:
            earlier = list(self._histories[conversation]) if conversation else []
        body = {
            "model": name,
            "messages": [*earlier, {"role": "user", "content": f"{marker} {words}"}],
            "max_tokens": chance.randint(2, 12),
            "temperature": 0,
            "stream": chance.random() < 0.6,
        }
        return body | ({"stream_options": {"include_usage": True}} if body["stream"] else {}), conversation

    def _post(self, body, key, slowly):
        data = json.dumps(body).encode()

        def pieces():
            for at in range(0, len(data), step := len(data) // 3 + 1):
                time.sleep(0.1)
                yield data[at : at + step]

        headers = {"Content-Type": "application/json", "Connection": "close", "X-Api-Key": self._secrets[key]}
        options = {"headers": headers, "timeout": 300}
        with self._server.http.stream(
            "POST", _ROUTE, content=pieces() if slowly else data, **options
        ) as response:
            self._sent_by[response.headers.get("X-Request-Id")] = key
            time.sleep(0.5 * slowly)
            return response.status_code, response.read().decode()

    def ask(self, number):
        """Gives `answered`, `hung up` or the cause of an explicit failure."""
        chance, marker = random.Random(f"{self._seed} {number}"), f"MARK{number}X"
        key = chance.choice(_KEYS)
        body, conversation = self._body(chance, marker, key)
        if chance.random() < 0.15 and (copied := self._anothers_request(key)):
            body, conversation = copied, None
        if chance.random() < 0.06:
            with suppress(ConnectionError), self._server.send_raw(body, key=self._secrets[key]):
                time.sleep(chance.random() / 4)
            return "hung up"
        status, raw = self._post(body, key, slowly=chance.random() < 0.05)
        for _ in range(_RETRIES):  # As the SDKs do. Silent clients may hold every connection for a second.
            if status == 503 and "connections at once" in raw:
                time.sleep(0.5)
                status, raw = self._post(body, key, slowly=False)
        documents, text = _read(raw, body["stream"] and status == 200)
        if "error" in documents[-1]:
            assert "[DONE]" not in raw
            return _refusal(body["model"], status, documents[-1]["error"])

        assert {each["model"] for each in documents} == {body["model"]}, raw
        assert documents[-1]["usage"]["completion_tokens"] == body["max_tokens"], raw
        assert not body["stream"] or raw.rstrip().endswith("data: [DONE]"), raw
        assert set(re.findall(r"MARK\d+X", text)) == ({marker} if body["model"] == ECHO else set()), raw
        if marker not in json.dumps(body):
            assert documents[-1]["timings"]["cache_n"] <= _MARKER_TOKENS, (
                f"{key} got another key's cache: {raw}"
            )
            self.copies += 1
            return "answered"
        with self._lock:
            self._answered[key] += 1
            turns = [*body["messages"], {"role": "assistant", "content": text}]
            self._histories[conversation] = turns if len(turns) < 2 * _MOST_TURNS else []
            if body["model"] != ECHO:
                self.answers.append((body, text))
                self._latest = key, body
        return "answered"

    def _anothers_request(self, key):
        """The latest that was answered, whose cache is still there. Each conversation is copied once."""
        with self._lock:
            sender, body = self._latest
            opening = body and body["messages"][0]["content"]
            if sender in (None, key) or opening in self._copied:
                return None
            self._copied.add(opening)
            return body

    def check_what_each_key_sees(self):
        for key, secret in self._secrets.items():
            own = {"X-Api-Key": secret}
            records = self._server.http.get("/onebit/requests", headers=own).json()["requests"]
            assert {(each["key_name"], self._sent_by.get(each["id"], key)) for each in records} <= {
                (key, key)
            }
            usage = self._server.http.get("/onebit/usage", headers=own).json()["usage"]
            assert {each["key"] for each in usage} == {key}
            assert sum(each["requests"] for each in usage) >= self._answered[key]

    def replay(self, count):
        """Random weights repeat no marker. But another model, or another's cache, would change their answer.

        So some answers are asked for again, alone and without any cache. Gives those that differ.
        """
        differing = []
        for body, text in random.Random(self._seed).sample(self.answers, count):
            alone = {key: body[key] for key in ("model", "messages", "max_tokens", "temperature")}
            headers = {"X-Api-Key": self._secrets[_KEYS[0]]}
            response = self._server.http.post(_ROUTE, json=alone | {"cache_prompt": False}, headers=headers)
            if _read(response.raise_for_status().text, False)[1] != text:
                differing.append((alone, text, response.text))
        return differing
