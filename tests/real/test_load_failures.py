"""The pinned engine as it was built, and what onebit says when an engine cannot start."""

import os
import subprocess

import pytest

from onebit.builds import builder
from onebit.builds.pins import get_pin
from tests.support import headers, tiny_models
from tests.support.cli import onebit


def test_the_pinned_engine_is_the_pin_and_has_its_tools(engine):
    said = subprocess.run([engine, "--version"], capture_output=True, text=True, timeout=60)
    assert get_pin("upstream").repository.commit[:7] in said.stdout + said.stderr
    assert all(os.access(engine.with_name(name), os.X_OK) for name in ("ggml-rpc-server", "llama-fit-params"))
    assert builder.rpc_protocol(engine.parents[2] / "src") == (10, 0, 2)


@pytest.fixture
def failed_start(engine):
    def start(*args):
        options = ("--llama-server", engine, "--device", "cpu", "--port", "0", "-c", "256", "--threads", "1")
        said = onebit("serve", tiny_models.model(), *options, *args, code=4).stderr
        return said[said.rindex("error: The engine") :]

    return start


def test_a_missing_adapter_is_named_with_its_cause(failed_start, tmp_path):
    said = failed_start("--", "--lora", tmp_path / "gone.gguf")
    assert "gone.gguf" in said and "No such file" in said and "--lora" in said and "doctor" not in said


def test_a_projector_that_is_too_new_is_named_with_the_way_to_do_without(failed_start, tmp_path):
    keys = {"clip.projector_type": "from-the-future", "clip.has_vision_encoder": True}
    projector = headers.write(
        tmp_path / "mmproj.gguf", "clip", {}, [("mm.0.weight", (64, 64), headers.F16)], keys
    )
    said = failed_start("--mmproj", projector)
    assert "unknown projector type: from-the-future" in said and "--mmproj none" in said


def test_an_engine_that_lists_no_gpu_is_quoted(old_engine, tiny):
    options = ("--llama-server", old_engine, "--device", "vulkan")
    said = onebit("plan", tiny, *options, env={"VK_DRIVER_FILES": "/nowhere.json"}).stderr
    reason = said.partition("lists no vulkan GPU. It says:")[2]
    assert "/nowhere.json" in reason and "VK_DRIVER_FILES is set" in reason
