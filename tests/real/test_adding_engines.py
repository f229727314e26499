"""`onebit engine add` with real binaries."""

import subprocess
from pathlib import Path

import pytest

from onebit.builds import store
from onebit.config.files import sha256_file
from tests.support.cli import onebit, onebit_json

pytestmark = pytest.mark.usefixtures("sysroot")


def test_real_engines_are_added_and_the_stable_folder_follows_the_current_one(engine, old_engine):
    def version():
        said = subprocess.run(
            [folder / "llama-server", "--version"], capture_output=True, text=True, timeout=60
        )
        return said.stdout + said.stderr

    added = onebit_json("engine", "add", "old", "--binary", old_engine.parent)
    # conda-forge's CPU package has the Vulkan back end too.
    assert added["devices"] == added["current_for"] == ["vulkan", "cpu"] and added["family"] is None
    assert added["hashes"]["llama-server"] == sha256_file(old_engine)
    assert any("libggml" in name for name in added["hashes"])
    onebit("engine", "add", "new", "--binary", engine, "--family", "upstream")
    folder = Path(onebit("engine", "path").stdout.strip())
    assert "3c585b3" in version()
    onebit("engine", "use", "new")
    assert onebit_json("engine", "path")["path"] == str(folder) and "f5e6915" in version()
    assert store.engine_with_binary(folder / "llama-server").family == "upstream"
    assert onebit_json("engine", "rollback")["current"]["cpu"] == "old" and "3c585b3" in version()
    onebit("engine", "use", "new")
    assert onebit_json("engine", "use", "old")["current"] == {"vulkan": "old", "cpu": "old"}
    onebit("engine", "remove", "new")
    assert engine.exists() and store.names() == ["old"]
