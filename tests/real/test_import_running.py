"""`onebit import --pid`, on real llama-servers."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx

from onebit.config import profiles
from tests.support import tiny_models
from tests.support.planning import call, plan, refusal, succeeds, value
from tests.support.serving import free_port, serving, until


@contextmanager
def running(binary, *args, cwd, **env):
    """Gives the process id and the port of a bare llama-server."""
    port = free_port()

    def is_up():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

    command = [binary, *args, "--port", str(port)]
    with subprocess.Popen(command, cwd=cwd, env=os.environ | env, stderr=subprocess.DEVNULL) as process:
        try:
            until(is_up)
            yield process.pid, port
        finally:
            process.kill()


def test_a_running_server_becomes_a_profile_with_its_settings_and_without_its_keys(engine, home, tmp_path):
    shutil.copy(tiny_models.model(), tmp_path / "my model.gguf")
    args = ("-m", "my model.gguf", "-a", "mine", "-t", "1", "--temp", "0.25", "--api-key", "sk-flag-secret")
    env = {
        "LLAMA_ARG_CTX_SIZE": "512",
        "OMP_PROC_BIND": "false",
        "LLAMA_API_KEY": "sk-secret",
        "EDITOR": "ed",
    }
    with running(engine, *args, cwd=tmp_path, **env) as (pid, port):
        report = succeeds("import", "--pid", pid)
        headers = {"Authorization": "Bearer sk-flag-secret"}
        was = httpx.get(f"http://127.0.0.1:{port}/props", headers=headers, trust_env=False).json()
    assert report["command"] == f"onebit serve --profile mine --port {port}"
    assert "secret" not in repr(report) + (home / "profiles/mine.yaml").read_text()
    saved, planned = profiles.stack("mine").settings, plan("--profile", "mine")
    assert (saved.llama_server, saved.device) == (os.path.realpath(engine), "cpu")
    assert saved.env["OMP_PROC_BIND"] == "false" and "EDITOR" not in saved.env
    assert (value(planned, "-m"), value(planned, "--temp")) == (str(tmp_path / "my model.gguf"), "0.25")
    context = was["default_generation_settings"]["n_ctx"]
    assert (planned["slots"], planned["longest_context"]) == (was["total_slots"], context)


def test_a_server_with_vulkans_libraries_and_no_gpu_in_use_stays_on_the_cpu(old_engine, tmp_path):
    hidden = {"VK_DRIVER_FILES": os.devnull, "VK_ICD_FILENAMES": os.devnull}
    with running(old_engine, "-m", tiny_models.model(), "-a", "old", cwd=tmp_path, **hidden) as (pid, _):
        succeeds("import", "--pid", pid)
    assert plan("--profile", "old")["device"] == "cpu"


def test_a_router_is_pointed_to_its_preset_which_gives_the_routers_names(engine, tmp_path):
    (preset := tmp_path / "my.ini").write_text(f"[acme/Tiny:UD-Q4_K_XL]\nmodel = {tiny_models.model()}\n")
    with running(engine, "--models-preset", "my.ini", cwd=tmp_path) as (pid, port):
        status, report = call("import", "--pid", pid)
        (listed,) = httpx.get(f"http://127.0.0.1:{port}/v1/models", trust_env=False).json()["data"]
    assert (status, report["models"][0]["commands"]) == (2, [f"onebit import {preset}"])
    assert listed["id"] in succeeds("import", preset)["models"][0]["settings"]["alias"]


def test_a_process_that_cannot_be_imported_is_refused_with_the_reason(engine, monkeypatch):
    def said(*args):
        return refusal(2, *args, command="import")

    with serving(tiny_models.model(), "--llama-server", engine, "--device", "cpu", "-c", 256) as server:
        assert "onebit itself runs" in said("--pid", server.model()["engine_pid"])
    assert "not llama-server" in said("--pid", os.getpid())
    assert "no process" in said("--pid", 2**22 + 1)
    assert "either" in said() and "either" in said("a.sh", "--pid", os.getpid())
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert "belongs to the user" in said("--pid", os.getpid())
