"""What the tests and benchmarks run on: three real engines, four real models and some Debian packages.

`python -m scripts.testbed` prepares them all. They are kept in ~/.cache/onebit-testbed, so every
checkout shares them. ONEBIT_TEST_ENGINE=PATH names a llama-server to use instead of building the pin.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from onebit.config.files import locked, sha256_file

# These are taken at import, because tests change HOME and much else.
_ENVIRONMENT = dict(os.environ)
FOLDER = user_cache_path("onebit-testbed")
IN_CI = _ENVIRONMENT.get("CI", "").lower() not in ("", "0", "false")

_CHECKOUT = Path(__file__).parent.parent
_OLLAMA = "ollama ==0.24.0 cpu*"
_WHISPER = "whisper.cpp ==1.8.3"
_OLD_ENGINE = "llama.cpp ==9222 cpu*"
# Each program that is needed, and the Debian package that has it.
FOR_TESTS = {
    "chromium": "chromium",
    "systemd-analyze": "systemd",
    "systemd-socket-activate": "systemd",
    "desktop-file-validate": "desktop-file-utils",
    "gio": "libglib2.0-bin",
    "dbus-daemon": "dbus",
    "espeak-ng": "espeak-ng",
}
_FOR_BENCHMARKS = {"nginx": "nginx-light"}


class SetupError(Exception):
    """Something that the tests need cannot be had."""


def _run(*argv: object, timeout: float = 1800, **variables: str) -> str:
    command = [str(each) for each in argv]
    done = subprocess.run(
        command,
        env=_ENVIRONMENT | variables,
        cwd=_CHECKOUT,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        timeout=timeout,
    )
    if done.returncode:
        raise SetupError(
            f"`{' '.join(command)}` failed with status {done.returncode}.\n{done.stdout[-2000:]}"
        )
    return done.stdout


def _which(program: str) -> str | None:
    return shutil.which(program, path=f"{_ENVIRONMENT.get('PATH', os.defpath)}:/usr/sbin")


def _built(*options: str) -> Path:
    build = (sys.executable, "-m", "onebit", "build", "--device", "cpu", "--json", *options)
    with locked(FOLDER / "pinned.lock"):
        record = _run(*build, timeout=7200, ONEBIT_HOME=str(FOLDER / "home"), ONEBIT_ENGINE_SOURCE="mirror")
    return Path(json.loads(record)["binary"])


@cache
def pinned_engine() -> Path:
    """The pinned llama-server, with ggml-rpc-server and llama-fit-params beside it."""
    if given := _ENVIRONMENT.get("ONEBIT_TEST_ENGINE"):
        return Path(given).absolute()
    inputs = sorted(path for path in (_CHECKOUT / "vendor").rglob("*") if path.is_file())
    was_built = FOLDER / f"pinned-{hashlib.sha256(b''.join(map(Path.read_bytes, inputs))).hexdigest()[:12]}"
    if (
        "PYTEST_VERSION" in os.environ and not was_built.exists()
    ):  # It would hide the progress of a long build.
        raise SetupError(
            "The pinned engine has not been built. Run `make test`, or `python -m scripts.testbed`."
        )
    binary = _built()
    was_built.touch()
    return binary


@cache
def plain_engine() -> Path:
    """The pin without onebit's patches, for the checks and benchmarks that compare the two."""
    return _built("--no-patches", "--name", "plain")


def _from_conda_forge(folder: str, package: str) -> Path:
    """Installs a package once, and gives the folder of its programs."""
    prefix = FOLDER / folder
    with locked(FOLDER / f"{folder}.lock"):
        if not (prefix / ".installed").exists():
            shutil.rmtree(prefix, ignore_errors=True)
            _run(sys.executable, "-m", "scripts.conda_package", prefix, package)
            (prefix / ".installed").touch()
    return prefix / "bin"


@cache
def old_engine() -> Path:
    """conda-forge's build 9222, whose flags differ from the pin's."""
    return _from_conda_forge("b9222", _OLD_ENGINE) / "llama-server"


@cache
def ollama() -> Path:
    """Ollama's command line, as a client of onebit."""
    return _from_conda_forge("ollama-0.24", _OLLAMA) / "ollama"


@cache
def whisper_server() -> Path:
    return _from_conda_forge("whisper-1.8.3", _WHISPER) / "whisper-server"


@cache
def whisper_model() -> Path:
    target = FOLDER / "models" / "whisper" / "ggml-tiny.bin"
    with locked(FOLDER / "models.lock"):
        if not target.exists():
            _run(sys.executable, "-m", "scripts.convert_whisper", target)
    return target


def _converted(constant: str) -> Path:
    """Each model has a folder of its own, named after the converter that made it."""
    from scripts import convert

    original = getattr(convert, constant)
    folder = FOLDER / "models" / f"{constant.lower()}-{sha256_file(Path(convert.__file__))[:8]}"
    target = folder / original.file_name
    with locked(FOLDER / "models.lock"):
        if not target.exists():
            # A process of its own, so that the download sees the real environment.
            code = f"from scripts.convert import *; download_and_convert({constant}, Path(sys.argv[1]))"
            _run(sys.executable, "-c", code, target)
    return target


@cache
def chat_model() -> Path:
    """SmolLM2-135M-Instruct in Q8_0."""
    return _converted("CHAT")


@cache
def embedding_model() -> Path:
    """all-MiniLM-L6-v2 in Q8_0."""
    return _converted("EMBEDDING")


@cache
def reranking_model() -> Path:
    """ms-marco-MiniLM-L6-v2 in Q8_0."""
    return _converted("RERANKING")


def install_packages(programs: dict[str, str]) -> None:
    missing = sorted({package for program, package in programs.items() if not _which(program)})
    if not missing:
        return
    sudo = [] if os.geteuid() == 0 else ["sudo", "-n"]
    allowed = not sudo or (
        _which("sudo") and subprocess.run([*sudo, "true"], capture_output=True, timeout=30).returncode == 0
    )
    if not allowed or not _which("apt-get"):
        raise SetupError(
            f"Some programs are missing. Run `sudo apt-get install {' '.join(missing)}`, "
            "or install your distribution's packages for them."
        )
    print(f"Installing {', '.join(missing)}.", flush=True)
    apt = (*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300")
    _run(*apt, "update")
    _run(*apt, "install", "--yes", "--no-install-recommends", *missing)


def _install_for_tests() -> None:
    try:
        install_packages(FOR_TESTS)
    except SetupError as error:
        if IN_CI:
            raise
        print(f"{error}\nThe tests that need them will be skipped.", flush=True)


def main() -> None:
    try:
        if "--bench" in sys.argv[1:]:
            install_packages(_FOR_BENCHMARKS)
        else:
            _install_for_tests()
        models = (chat_model, embedding_model, reranking_model, whisper_model)
        for prepare in (*models, old_engine, ollama, whisper_server, pinned_engine):
            print(f"{prepare.__name__}: {prepare()}", flush=True)
    except SetupError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
