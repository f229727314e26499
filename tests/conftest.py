"""Every test has its own home folder. The real engines and models are built once, outside the checkout."""

import itertools
import os
import random
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from scripts import testbed

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("quick")

# A background job or nohup hands these down ignored. Once caught here, they are at their defaults in children.
for _number in (signal.SIGINT, signal.SIGHUP):
    if signal.getsignal(_number) == signal.SIG_IGN:
        signal.signal(_number, lambda *_: None)

REAL_ENVIRONMENT = dict(os.environ)
_FOREIGN = ("ONEBIT_", "LLAMA_", "GGML_", "HSA_", "IREE_", "XDG_", "LISTEN_", "NOTIFY_", "WATCHDOG_")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """ONEBIT_HOME. HOME, the Hugging Face cache and the sockets' folder are the test's own too."""
    for name in os.environ:
        if name.startswith(_FOREIGN) or name in ("HF_HUB_CACHE", "FORCE_COLOR", "RUNTIME_DIRECTORY"):
            monkeypatch.delenv(name)
    sockets = tempfile.mkdtemp(prefix="ob", dir="/tmp")
    for folder in ("user", "onebit"):
        (tmp_path / folder).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setenv("XDG_RUNTIME_DIR", sockets)
    monkeypatch.setenv("ONEBIT_HOME", str(tmp_path / "onebit"))
    monkeypatch.setenv("ONEBIT_ENGINE_SOURCE", "mirror")
    yield tmp_path / "onebit"
    shutil.rmtree(sockets, ignore_errors=True)


@pytest.fixture
def seeded(monkeypatch):
    """Makes the checks and benchmarks that run in this process write the same prompts every time."""
    seeds = itertools.count()

    class Seeded(random.Random):
        def __init__(self, seed=None):
            super().__init__(next(seeds) if seed is None else seed)

    monkeypatch.setattr(random, "Random", Seeded)
    random.seed(0)


@pytest.fixture(scope="session")
def engine() -> Path:
    """The pinned llama-server, as `onebit build --device cpu` made it. ggml-rpc-server lies beside it."""
    return testbed.pinned_engine()


@pytest.fixture(scope="session")
def old_engine() -> Path:
    """conda-forge's build 9222."""
    return testbed.old_engine()


@pytest.fixture(scope="session")
def model() -> Path:
    """SmolLM2-135M-Instruct in Q8_0."""
    return testbed.chat_model()


@pytest.fixture(scope="session")
def embedding_model() -> Path:
    return testbed.embedding_model()


@pytest.fixture
def tiny(tmp_path) -> Path:
    """A header to plan for, and to give to a stand-in engine."""
    from tests.support import headers

    return headers.model(tmp_path / "models" / "tiny.gguf")


@pytest.fixture
def sysroot(tmp_path, monkeypatch) -> Path:
    """ONEBIT_SYSROOT, empty until a function of tests/support/machines.py fills it."""
    root = tmp_path / "sysroot"
    root.mkdir()
    monkeypatch.setenv("ONEBIT_SYSROOT", str(root))
    return root
