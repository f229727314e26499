"""Laying out the source of a build: fetched or copied, then patched, and only then given its name."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from onebit.config.hashing import sha256_file
from onebit.engines import gitsource, mirror, store
from onebit.engines.pins import Mirror, Repository
from onebit.engines.steps import Runner, without_credentials
from onebit.errors import EngineError, UsageError


@dataclass(frozen=True)
class Patch:
    name: str
    content: bytes

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


def mirror_only() -> bool:
    value = os.environ.get("ONEBIT_ENGINE_SOURCE", "").lower()
    if value not in ("", "auto", "mirror"):
        raise UsageError(f"ONEBIT_ENGINE_SOURCE is {value!r}.", "Set it to mirror, or unset it.")
    return value == "mirror"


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
        return f"Take {self.commit} from {release}" if mirror_only() else f"{from_git}, or else {release}"

    def lay_out(self, target: Path, runner: Runner) -> None:
        if not (self.pinned and mirror_only()):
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
        mirror.unpack(self.mirror, target, runner)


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
    """A target that exists is whole and patched, so an interrupted build resumes after this step."""
    if target.exists():
        return
    runner.watcher.step(source.describe())
    partial = target.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        source.lay_out(partial, runner)
        for number, patch in enumerate(patches, 1):
            runner.watcher.step(f"Apply {patch.name}")
            kept = target.with_name(f"{number}.patch")
            kept.write_bytes(patch.content)
            # Within someone else's repository, `git apply` would skip every file and report success.
            alone = {"GIT_CEILING_DIRECTORIES": str(target.parent.resolve())}
            applied = runner.attempt("git", "apply", "--whitespace=nowarn", kept, cwd=partial, env=alone)
            runner.demand(
                applied, f"Applying {patch.name}", "It must apply cleanly: rebase it on this source."
            )
        partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
