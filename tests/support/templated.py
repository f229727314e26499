"""One server with a tiny model under several chat templates, whose rendered prompts a test can read."""

import json
import os
import struct
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from tests.support import tiny_models
from tests.support.serving import serving

EFFORT_GUARD = (
    "{%- if enable_thinking is not false and reasoning_effort | default('xhigh') not in ['low', 'medium', 'xhigh'] %}"
    "{{ raise_exception('No such effort: ' ~ reasoning_effort) }}{% endif %}"
)
"""Put before a template, it refuses the levels that Qwen3.8's does."""
EFFORT_LEVELS = (
    EFFORT_GUARD + "Effort: {{ reasoning_effort | default('xhigh') }}\n"
    "{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}assistant:"
)
_PROBE = "One, two, three,"
"""What the watchdog asks after a server error."""


class Templated:
    def __init__(self, server, prompts):
        self.server, self.http, self._prompts = server, server.http, prompts

    def post(self, model, path, body):
        """Gives the response, and the prompt that the engine made, or None if it made none."""
        response, prompt = self._post_once(model, path, body)
        # The engine names its files by the millisecond, so a probe that comes at once overwrites the prompt.
        if response.status_code != 400 and (prompt or "").startswith(_PROBE):
            return self._post_once(model, path, body)
        return response, prompt

    def _post_once(self, model, path, body):
        for file in self._prompts.iterdir():
            file.unlink()
        response = self.http.post(path, content=json.dumps({**body, "model": model}))
        # Beside it may lie the short prompts of a probe, or of a shared start that was computed first.
        prompts = [file.read_text(errors="replace") for file in self._prompts.iterdir()]
        return response, max(prompts, key=len, default=None)


def profile(template, *args, **settings):
    model = tiny_models.model(layers=1)
    chosen = ["--chat-template-file", str(tiny_models.template_file(template))] if template else []
    return {"model": str(model), "parallel": 1, "ctx_size": 8192, "args": [*chosen, *args], **settings}


@contextmanager
def templated(engine, profiles, env=None, flags=()):
    """Serves each profile under its name. It has a home of its own, so that a whole module can share it."""
    with tempfile.TemporaryDirectory(prefix="ob", dir="/tmp") as folder:
        home, chosen = Path(folder), []
        (prompts := home / "prompts").mkdir()
        for name, settings in profiles.items():
            common = {"llama_server": str(engine), "device": "cpu", "threads": 1, "self_check": False}
            # Only the pinned engine can write out its prompts.
            logged = [] if "llama_server" in settings else ["--log-prompts-dir", str(prompts)]
            args = [*settings.get("args", ()), *logged]
            (file := home / f"{name}.yaml").write_text(yaml.safe_dump(common | settings | {"args": args}))
            chosen += ["--profile", file]
        with pytest.MonkeyPatch.context() as patch:
            for name in [each for each in os.environ if each.startswith(("ONEBIT_", "LLAMA_", "XDG_"))]:
                patch.delenv(name)
            for name in ("ONEBIT_HOME", "XDG_RUNTIME_DIR", "HOME"):
                patch.setenv(name, folder)
            with serving(*chosen, *flags, env=env) as server:
                yield Templated(server, prompts)


def pushed_to_call(http, model):
    """A logit bias under which random weights call a tool at once, and then stop."""
    tokens = http.post("/tokenize", json={"model": model, "content": "<tool_call><|im_end|>"}).json()[
        "tokens"
    ]
    return [[tokens[0], 50], [tokens[1], 100]]


def bitmap(shade, side=8):
    pixels = bytes([shade]) * (3 * side * side)
    return b"BM" + struct.pack("<IIIIiiHH24x", 54 + len(pixels), 0, 54, 40, side, side, 1, 24) + pixels
