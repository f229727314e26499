"""API keys: the owner's variable, those that onebit made, and the lines of a key file. Only digests are held."""

import hashlib
import os
import secrets
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from enum import IntEnum, auto
from pathlib import Path

from onebit.config import folders
from onebit.config.files import PRIVATE, check_name, locked, read_record, validate_record, write_record
from onebit.config.key_lines import KeyLine, checked_secret, read_key_lines
from onebit.config.secrets import CREDENTIAL, VARIABLE
from onebit.errors import UsageError, did_you_mean

OWNER = "owner"
"""The name and the id of ONEBIT_API_KEY, of the private socket, and of everyone on a server without keys."""
AGENT = "agent"
"""The name and the id of the key that `onebit agent` hands over. Each start gets a secret of its own for it."""
MOST_KEYS = 1000
_MOST_AGENT_SECRETS = 100


class Role(IntEnum):
    """Each may do all that those before it may."""

    ANONYMOUS = auto()
    """Has no valid key, on a server that asks for one."""
    USER = auto()
    ADMIN = auto()
    OWNER = auto()


@dataclass(frozen=True)
class Key:
    id: str
    """What its cache, its records and its usage go by. A name may pass to another key."""
    name: str
    role: Role
    digests: tuple[str, ...]
    origin: str
    models: tuple[str, ...] = ()
    """The models and presets that it may ask. Empty for all."""


@dataclass(frozen=True)
class _StoredKey:
    name: str
    sha256: list[str]
    admin: bool = False
    models: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Store:
    keys: list[_StoredKey]


def digest_of(secret: str) -> str:
    """One round is enough, since the secrets that onebit stores are 192 random bits."""
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()


def _store_of(name: str = "") -> Path:
    """The server writes the agents' key, and may not be allowed to write the configuration."""
    return (
        folders.state_dir() / "agent-key.json"
        if name.lower() == AGENT
        else folders.config_dir() / "keys.json"
    )


def _read_store(path: Path) -> list[_StoredKey]:
    try:
        return validate_record(_Store, read_record(path), path).keys
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.", "Check its permissions.") from None


@contextmanager
def _editing(path: Path) -> Iterator[list[_StoredKey]]:
    with locked(path.with_suffix(".lock")):
        yield (keys := _read_store(path))
        write_record(path, asdict(_Store(keys)), PRIVATE)


def _new_secret() -> str:
    return f"sk-onebit-{secrets.token_hex(24)}"


def add(name: str, admin: bool, models: Sequence[str]) -> str:
    """Gives the secret, which is not kept."""
    if check_name(name, "a key").lower() in (OWNER, AGENT):
        raise UsageError(f"The name {name} is onebit's own.", "Take another, such as the person's.")
    if admin and models:
        raise UsageError("An administrator may ask every model.", "Leave out --admin or --model.")
    if not all(each.strip() for each in models):
        raise UsageError("--model names no model.", "Give a name from `onebit status`, or leave it out.")
    secret = _new_secret()
    with _editing(_store_of()) as keys:
        if any(each.name.lower() == name.lower() for each in keys):
            raise UsageError(
                f"There is a key named {name} already.",
                f"To replace it, run `onebit key remove {shlex.quote(name)}` first.",
            )
        if len(keys) >= MOST_KEYS:
            raise UsageError(f"There are {MOST_KEYS} keys, which is the limit.", "Remove one first.")
        keys.append(
            _StoredKey(name, [digest_of(secret)], admin, tuple(dict.fromkeys(map(str.strip, models))))
        )
    return secret


def add_agent_secret() -> str:
    """Earlier agents may still be running, so their secrets stay."""
    secret = _new_secret()
    with _editing(_store_of(AGENT)) as keys:
        digests = [*(keys[0].sha256 if keys else ()), digest_of(secret)]
        keys[:] = [_StoredKey(AGENT, digests[-_MOST_AGENT_SECRETS:])]
    return secret


def removable(name: str, key_file: str | None) -> Key:
    """Finds a key that onebit made. Of any other, the error says where to remove it."""
    if made := [each for each in _stored_keys(_store_of(name)) if each.name.lower() == name.lower()]:
        return made[0]
    known = read_keys(key_file).keys
    if other := next((each for each in known if each.name.lower() == name.lower()), None):
        raise UsageError(f"onebit did not make the key {other.name}.", f"Take it out of {other.origin}.")
    near = did_you_mean(name, (each.name for each in known))
    raise UsageError(f"There is no key named {name!r}.", f"{near}See `onebit key list`.")


def remove(name: str) -> None:
    with _editing(_store_of(name)) as keys:
        keys[:] = [each for each in keys if each.name != name]


def _stored_keys(path: Path) -> Iterator[Key]:
    for each in (each for each in _read_store(path) if each.sha256):
        key_id = AGENT if each.name == AGENT else each.sha256[0][:16]
        role = Role.ADMIN if each.admin else Role.USER
        yield Key(key_id, each.name, role, tuple(each.sha256), str(path), each.models)


def _key_of_line(line: KeyLine) -> Key:
    # A client may have been given the whole line, quotes and all.
    digests = tuple(dict.fromkeys((digest_of(line.secret), digest_of(line.text))))
    return Key(digests[0][:16], line.name, Role.ADMIN if line.is_admin else Role.USER, digests, line.where)


def _key_file(given: str | None) -> Path | None:
    """A system unit gets a copy, for a file that only root may read. That copy shows no later change."""
    folder = os.environ.get("CREDENTIALS_DIRECTORY")
    if folder and (copy := Path(folder, CREDENTIAL)).exists() and not (given and os.access(given, os.R_OK)):
        return copy
    return Path(given) if given else None


def has_made_any() -> bool:
    return bool(_read_store(_store_of()))


def files_of_keys(key_file: str | None) -> list[Path]:
    return [*filter(None, [_key_file(key_file)]), _store_of(), _store_of(AGENT)]


def owners_secret() -> str:
    return os.environ.get(VARIABLE, "").strip()


def secret_to_send(key_file: str | None) -> str | None:
    """For a client: the last of the file, or else the variable."""
    if not key_file:
        return checked_secret(secret, VARIABLE) if (secret := owners_secret()) else None
    problems: list[UsageError] = []
    found = list(read_key_lines(Path(key_file), problems))
    if problems:
        raise problems[0]
    return found[-1].secret


@dataclass(frozen=True)
class KeyList:
    keys: list[Key]
    problems: list[UsageError]

    @property
    def are_asked_for(self) -> bool:
        """A source that cannot be read must not leave a server open. The agents' key alone closes none."""
        return bool(self.problems) or any(each.id != AGENT for each in self.keys)

    def checked(self) -> "KeyList":
        if self.problems:
            raise self.problems[0]
        return self


def read_keys(key_file: str | None) -> KeyList:
    """What cannot be read is among the problems, and costs only its own keys."""
    problems: list[UsageError] = []

    def of_owner() -> Iterator[Key]:
        if secret := owners_secret():
            yield Key(OWNER, OWNER, Role.OWNER, (digest_of(checked_secret(secret, VARIABLE)),), VARIABLE)

    def read(source: Iterator[Key]) -> list[Key]:
        try:
            return list(source)
        except UsageError as error:
            problems.append(error)
            return []

    path = _key_file(key_file)
    in_file = read(map(_key_of_line, read_key_lines(path, problems))) if path else []
    made = [*read(_stored_keys(_store_of())), *read(_stored_keys(_store_of(AGENT)))]
    names = {OWNER, AGENT, *(each.name.lower() for each in made)}
    for at, key in enumerate(in_file):
        if not key.name or key.name.lower() in names:
            in_file[at] = replace(key, name=f"{key.name or 'file'}-{key.id[:6]}")
        names.add(key.name.lower())
    # Of two entries with one secret, onebit's own counts, or else the one with the higher role.
    by_id = {key.id: key for key in in_file}  # The order of the file gives the keys their numbers.
    by_id |= {key.id: key for key in (*sorted(in_file, key=lambda each: each.role), *made)}
    return KeyList([*read(of_owner()), *by_id.values()], problems)
