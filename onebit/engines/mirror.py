"""The pinned tree out of a Python source release, fetched by pip from the user's own index."""

import importlib.util
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from onebit.config import folders
from onebit.config.files import locked
from onebit.config.hashing import sha256_file
from onebit.engines.pins import Mirror
from onebit.engines.steps import Runner
from onebit.errors import EngineError, NotNowError

_HINT = "Check pip's index and the network, or build from a local tree with --source DIR."


def _python_with_pip(scratch: Path, runner: Runner) -> str:
    """uv and pipx install onebit without pip."""
    if importlib.util.find_spec("pip"):
        return sys.executable
    made = runner.attempt(sys.executable, "-m", "venv", scratch / "venv")
    runner.demand(made, "Getting pip", "Install pip beside onebit, or your distribution's python3-venv.")
    return str(scratch / "venv/bin/python")


def _download(mirror: Mirror, archive: Path, runner: Runner) -> None:
    release = f"{mirror.package}=={mirror.version}"
    with tempfile.TemporaryDirectory(dir=archive.parent) as name:
        scratch = Path(name)
        (scratch / "wanted.txt").write_text(f"{release} --hash=sha256:{mirror.sha256}\n")
        pip = (_python_with_pip(scratch, runner), "-m", "pip", "download", "--no-input", "--no-deps")
        options = ("--no-binary", mirror.package, "--require-hashes", "-r", "wanted.txt", "--dest", "got")
        done = runner.attempt(*pip, *options, cwd=scratch, patience=1800)
        runner.demand(done, f"Downloading {release}", _HINT)
        got = [path for path in (scratch / "got").iterdir() if sha256_file(path) == mirror.sha256]
        if not got:
            raise EngineError(f"What pip downloaded for {release} does not have the pinned checksum.", _HINT)
        got[0].replace(archive)


def unpack(mirror: Mirror, target: Path, runner: Runner) -> None:
    archive = folders.cache_dir() / "sources" / f"{mirror.package}-{mirror.version}.tar.gz"
    busy = NotNowError(f"Another build is fetching {archive.name}.", "Run this again when it has finished.")
    with locked(archive.with_suffix(".lock"), busy):
        if not archive.exists() or sha256_file(archive) != mirror.sha256:
            _download(mirror, archive, runner)
    prefix = f"{mirror.folder}/"
    with tarfile.open(archive) as tar:
        for member in tar:
            inside = member.name.partition("/")[2]
            parts = inside.removeprefix(prefix).split("/")
            # The tree's `.git` is a dangling link to a parent, which makes Ninja reconfigure for ever.
            if not inside.startswith(prefix) or {".git", ".."} & set(parts) or member.isdir():
                continue
            if content := tar.extractfile(member):
                path = target.joinpath(*parts)
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)
                path.chmod(0o755 if member.mode & 0o100 else 0o644)
