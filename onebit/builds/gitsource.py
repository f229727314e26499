"""Checking out one commit of a git repository, through a cache, even when only its short id is known."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from onebit.builds import store
from onebit.builds.pins import Repository
from onebit.builds.steps import Result, Runner
from onebit.config import folders
from onebit.config.files import locked, read_record, write_record
from onebit.config.secrets import without_credentials
from onebit.errors import EngineError, NotNowError

_FULL_ID = re.compile(r"[0-9a-f]{40}")
_PROGRESS = re.compile(r"Receiving objects: +\d+% \((\d+)/(\d+)\)")
_REACH_SECONDS = 10


def _resolved_path() -> Path:
    return store.root() / "resolved.json"


def _resolved() -> dict[str, str]:
    with suppress(FileNotFoundError):
        return read_record(_resolved_path())
    return {}


def _key(repository: Repository) -> str:
    return f"{without_credentials(repository.url)} {repository.commit}"


def full_id(repository: Repository) -> str | None:
    """The commit's full id, if it was given, or resolved by an earlier build."""
    return repository.commit if _FULL_ID.fullmatch(repository.commit) else _resolved().get(_key(repository))


class _Cache:
    """A bare repository that keeps each commit that was asked for, whatever becomes of it upstream."""

    def __init__(self, repository: Repository, runner: Runner) -> None:
        self._repository, self._runner = repository, runner
        self._url = without_credentials(repository.url)
        digest = hashlib.sha256(self._url.encode(errors="replace")).hexdigest()
        self.path = folders.cache_dir() / "sources" / f"{digest[:16]}.git"

    def _git(self, *args: str, idle_timeout: float = 300) -> Result:
        def show(line: str) -> None:
            if found := _PROGRESS.search(line):
                self._runner.watcher.progress(int(found[1]), int(found[2]))

        git = ("git", "-c", "gc.auto=0", "-c", "maintenance.auto=false", "--git-dir", self.path)
        return self._runner.run(*git, *args, idle_timeout=idle_timeout, on_line=show)

    def _commits(self, prefix: str) -> list[str]:
        """By object id alone: a branch or tag that is named like the id must not stand in for it."""
        objects = filter(_FULL_ID.fullmatch, self._git("rev-parse", f"--disambiguate={prefix}").lines)
        return [each for each in objects if "commit" in self._git("cat-file", "-t", each).lines]

    def _fetch(self, full: str | None) -> list[str]:
        url, branch, wanted = self._repository.url, self._repository.branch, full or self._repository.commit
        hint = "Check the address and the network. `onebit build --source DIR` builds from a local tree."
        self._git("ls-remote", "--", url, "HEAD", idle_timeout=_REACH_SECONDS).check(
            f"Reaching {self._url}", hint
        )
        if full and self._git("fetch", "--progress", "--no-tags", "--depth=1", "--", url, full).ok:
            return self._commits(full)
        # Git cannot fetch a short id, and a rebased branch reaches its old tips only through tags.
        for heads in (branch, "*") if branch else ("*",):
            deepen = ["--unshallow"] if (self.path / "shallow").exists() else []
            refs = (f"+refs/heads/{heads}:refs/heads/{heads}", "+refs/tags/*:refs/tags/*")
            fetched = self._git("fetch", "--progress", "--prune", *deepen, "--", url, *refs)
            if fetched.ok and (found := self._commits(wanted)):
                return found
        fetched.check(f"Fetching {self._url}", hint)
        return []

    def obtain(self) -> str:
        """The full id of the commit, which is then in the cache."""
        for stale in self.path.glob("**/*.lock"):  # Left by a git that was killed.
            stale.unlink()
        self._git("init", "--quiet", "--bare").check(f"Making {self.path}")
        short, full = self._repository.commit, full_id(self._repository)
        if full and self._git("show-ref", "--verify", "--quiet", f"refs/onebit/{full}").ok:
            return full
        found = self._fetch(full)
        if not found and full and full != short:
            raise EngineError(
                f"{self._url} no longer has {full}, which {short} meant when it was first built here.",
                f"Name another commit with --git and --commit, or remove its line from {_resolved_path()}.",
            )
        if not found:
            raise EngineError(
                f"No branch or tag of {self._url} leads to commit {short}.",
                "Check the id. If the branch was rebased, its full id may still be fetched.",
            )
        if len(found) > 1:
            raise EngineError(f"{short} could mean {' or '.join(found)}.", "Give the full id.")
        self._git("update-ref", f"refs/onebit/{found[0]}", found[0]).check("Keeping the commit")
        if not full:
            with locked(store.root() / "store.lock"):
                write_record(_resolved_path(), _resolved() | {_key(self._repository): found[0]})
        return found[0]


def check_out(repository: Repository, target: Path, runner: Runner) -> None:
    """Into a new folder. Afterwards `full_id` knows the commit."""
    cache = _Cache(repository, runner)
    url = without_credentials(repository.url)
    busy = NotNowError(f"Another build is fetching {url}.", "Run this again when it has finished.")
    with locked(cache.path.with_suffix(".lock"), busy):
        commit = cache.obtain()
        target.mkdir(parents=True)
        commands = [
            ("init", "--quiet"),
            ("fetch", "--quiet", "--no-tags", "--depth=1", str(cache.path), f"refs/onebit/{commit}"),
            ("-c", "core.autocrlf=false", "checkout", "--quiet", "--detach", commit),
            ("remote", "add", "origin", "--", url),
        ]
        for command in commands:
            done = runner.run("git", *command, cwd=target)
            done.check(f"Checking out {commit}", f"If the cache is damaged, remove {cache.path}.")
    if (modules := target / ".gitmodules").exists() and modules.stat().st_size:
        done = runner.run("git", "submodule", "update", "--init", "--recursive", "--progress", cwd=target)
        done.check(f"Fetching the submodules of {url}")
