"""Where onebit keeps things: XDG folders, or everything under ONEBIT_HOME."""

import os
import stat
from pathlib import Path

from platformdirs.unix import Unix

from onebit.errors import UsageError

_XDG = Unix("onebit")
# sun_path holds 108 bytes, and the longest name that onebit adds takes about 40.
_LONGEST_SOCKET_ROOT = 60


def home() -> Path | None:
    given = os.environ.get("ONEBIT_HOME")
    return Path(given).expanduser().absolute() if given else None


def config_dir() -> Path:
    return home() or _XDG.user_config_path


def config_file() -> Path:
    return config_dir() / "config.yaml"


def profiles_dir() -> Path:
    return config_dir() / "profiles"


def data_dir() -> Path:
    """Engines, and models that onebit made."""
    return home() or _XDG.user_data_path


def models_dir() -> Path:
    return data_dir() / "models"


def cache_dir() -> Path:
    """What can be deleted at the cost of time alone."""
    root = home()
    return root / "cache" if root else _XDG.user_cache_path


def state_dir() -> Path:
    """Logs, reports and the records of running instances."""
    root = home()
    return root / "state" if root else _XDG.user_state_path


def socket_dir() -> Path:
    """A short folder that only this user can enter, made if need be."""
    session = os.environ.get("XDG_RUNTIME_DIR", "")
    for candidate in (os.environ.get("RUNTIME_DIRECTORY", ""), session):
        short = len(os.fsencode(candidate)) <= _LONGEST_SOCKET_ROOT
        if candidate.startswith("/") and short and "," not in candidate and os.access(candidate, os.W_OK):
            return _private(Path(candidate, "onebit"))
    return _private(Path(f"/tmp/onebit-{os.getuid()}"))


def _private(folder: Path) -> Path:
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise UsageError(
            f"{folder} is not a private folder of yours, so sockets in it would not be safe.",
            "Remove it, or set XDG_RUNTIME_DIR to a folder of your own.",
        )
    return folder


def shipped(relative: str) -> Path:
    """A path under `profiles/` or `vendor/`: inside the wheel, or beside the package in a checkout."""
    package = Path(__file__).parent.parent
    bundled = package / "_shipped"
    return (bundled if bundled.is_dir() else package.parent) / relative
