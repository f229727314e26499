"""A wheel and a git install each serve from outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.conftest import REAL_ENVIRONMENT
from tests.support.serving import serving

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)), env=REAL_ENVIRONMENT, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_install_serves(tmp_path, model, engine, way):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests", "docs"))
    if way == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source)
        (package,) = (tmp_path / "dist").glob("*.whl")
    else:
        for words in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
            run("git", *words.split(), cwd=source)
        package = f"git+file://{source}"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package)
    shutil.rmtree(source)
    # The dependencies are borrowed. A folder named in a .pth file brings no editable install along.
    (next((tmp_path / "venv").glob("lib/*/site-packages")) / "borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )
    assert str(tmp_path) in run(python, "-c", "import onebit; print(onebit.__file__)", cwd="/")

    command = tmp_path / "venv/bin/onebit"
    assert "qwen.attention" in subprocess.check_output(
        [command, "plan", model, "--profile", "strix-halo-hrx"], cwd="/", text=True
    )
    assert "f5e6915" in subprocess.check_output(
        [command, "build", "--device", "cpu", "--dry-run"], cwd="/", text=True
    )
    with serving(
        model, "--llama-server", engine, "--device", "cpu", "-c", "512", command=[command], cwd="/"
    ) as server:
        assert "Paris" in server.chat("What is the capital of France?").text
        assert server.http.get("/onebit/").status_code == 200
