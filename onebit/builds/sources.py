"""The source tree of a build: taken from git, from a pin's mirror on PyPI or from a folder, and then patched."""

import hashlib
import importlib.util
import os
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from onebit.builds import gitsource, store
from onebit.builds.pins import Mirror, Repository
from onebit.builds.steps import Runner
from onebit.config import folders
from onebit.config.files import locked, sha256_file
from onebit.config.secrets import without_credentials
from onebit.errors import EngineError, NotNowError, UsageError

_MIRROR_HINT = "Check pip's index and the network, or build from a local tree with --source DIR."


@dataclass(frozen=True)
class Patch:
    name: str
    content: bytes

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


@dataclass(frozen=True)
class GitSource:
    repository: Repository
    mirror: Mirror | None = None
    pinned: bool = False

    @property
    def place(self) -> str:
        return without_credentials(self.repository.url)

    @property
    def commit(self) -> str:
        return gitsource.full_id(self.repository) or self.repository.commit

    @property
    def identity(self) -> str:
        return f"{self.place} {self.repository.commit}"

    def describe(self) -> str:
        from_git = f"Fetch {self.commit} from {self.place}"
        if not self.mirror:
            return from_git
        release = f"the source release {self.mirror.package}=={self.mirror.version}"
        return f"Take {self.commit} from {release}" if _mirror_only() else f"{from_git}, or else {release}"

    def lay_out(self, target: Path, runner: Runner) -> None:
        if not (self.pinned and _mirror_only()):
            try:
                gitsource.check_out(self.repository, target, runner)
                return
            except EngineError as error:
                if not self.mirror:
                    raise
                runner.watcher.warn(f"{error.message.rstrip('.')}. Taking the checksummed mirror instead.")
                shutil.rmtree(target, ignore_errors=True)
        if not self.mirror:
            raise EngineError(
                f"{self.place} has no mirror, and ONEBIT_ENGINE_SOURCE=mirror rules out git.",
                "Unset ONEBIT_ENGINE_SOURCE.",
            )
        _unpack_mirror(self.mirror, target, runner)


def _mirror_only() -> bool:
    value = os.environ.get("ONEBIT_ENGINE_SOURCE", "").lower()
    if value not in ("", "auto", "mirror"):
        raise UsageError(f"ONEBIT_ENGINE_SOURCE is {value!r}.", "Set it to mirror, or unset it.")
    return value == "mirror"


def _python_with_pip(scratch: Path, runner: Runner) -> str:
    """uv and pipx install onebit without pip."""
    if importlib.util.find_spec("pip"):
        return sys.executable
    made = runner.run(sys.executable, "-m", "venv", scratch / "venv")
    made.check("Getting pip", "Install pip beside onebit, or your distribution's python3-venv.")
    return str(scratch / "venv/bin/python")


def _download_mirror(mirror: Mirror, archive: Path, runner: Runner) -> None:
    release = f"{mirror.package}=={mirror.version}"
    with tempfile.TemporaryDirectory(dir=archive.parent) as name:
        scratch = Path(name)
        (scratch / "wanted.txt").write_text(f"{release} --hash=sha256:{mirror.sha256}\n")
        pip = (_python_with_pip(scratch, runner), "-m", "pip", "download", "--no-input", "--no-deps")
        options = ("--no-binary", mirror.package, "--require-hashes", "-r", "wanted.txt", "--dest", "got")
        runner.run(*pip, *options, cwd=scratch, idle_timeout=1800).check(
            f"Downloading {release}", _MIRROR_HINT
        )
        got = [path for path in (scratch / "got").iterdir() if sha256_file(path) == mirror.sha256]
        if not got:
            raise EngineError(
                f"What pip downloaded for {release} does not have the pinned checksum.", _MIRROR_HINT
            )
        got[0].replace(archive)


def _unpack_mirror(mirror: Mirror, target: Path, runner: Runner) -> None:
    archive = folders.cache_dir() / "sources" / f"{mirror.package}-{mirror.version}.tar.gz"
    busy = NotNowError(f"Another build is fetching {archive.name}.", "Run this again when it has finished.")
    with locked(archive.with_suffix(".lock"), busy):
        if not archive.exists() or sha256_file(archive) != mirror.sha256:
            _download_mirror(mirror, archive, runner)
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


@dataclass(frozen=True)
class LocalSource:
    """A user's tree. It is copied, so that neither patches nor the build touch it."""

    folder: Path
    commit: str | None
    identity: str

    @property
    def place(self) -> str:
        return str(self.folder)

    def describe(self) -> str:
        return f"Copy {self.folder}"

    def lay_out(self, target: Path, runner: Runner) -> None:
        for path in _source_files(self.folder):
            copy = target / path.relative_to(self.folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy, follow_symlinks=False)
            if not copy.is_symlink():
                copy.chmod(copy.stat().st_mode | 0o200)


def _source_files(folder: Path) -> Iterator[Path]:
    """All but git's own files, build folders and virtual environments."""
    for path in sorted(folder.iterdir()):
        if path.name in (".git", "CMakeCache.txt"):
            continue
        if path.is_symlink() or path.is_file():
            # People keep models in the tree, and the build needs none.
            if path.suffix != ".gguf":
                yield path
        elif path.is_dir():
            foreign = any((path / mark).exists() for mark in ("CMakeCache.txt", "pyvenv.cfg"))
            if not foreign and not (path / "builds").resolve().is_relative_to(store.root().resolve()):
                yield from _source_files(path)


def tree_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in _source_files(folder):
        content = os.readlink(path) if path.is_symlink() else sha256_file(path)
        digest.update(os.fsencode(f"{path.relative_to(folder)}\0{content}\0"))
    return digest.hexdigest()


def prepare(
    source: GitSource | LocalSource, patches: tuple[Patch, ...], target: Path, runner: Runner
) -> None:
    """`target` appears only once it is complete and patched, so an interrupted build can resume from it."""
    if target.exists():
        return
    runner.watcher.step(source.describe())
    partial = target.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        source.lay_out(partial, runner)
        for number, patch in enumerate(patches, 1):
            runner.watcher.step(f"Apply {patch.name}")
            patch_file = target.with_name(f"{number}.patch")
            patch_file.write_bytes(patch.content)
            # Within someone else's repository, `git apply` would skip every file and report success.
            alone = {"GIT_CEILING_DIRECTORIES": str(target.parent.resolve())}
            applied = runner.run("git", "apply", "--whitespace=nowarn", patch_file, cwd=partial, env=alone)
            applied.check(f"Applying {patch.name}", "It must apply cleanly: rebase it on this source.")
        partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
