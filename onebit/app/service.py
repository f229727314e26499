"""Making, installing and removing systemd units."""

import grp
import os
import pwd
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from onebit.app.service_probe import Facts, Target, UnreachableError, gather, probe
from onebit.config import keys
from onebit.desktop import environment, owned, units
from onebit.desktop.manager import Manager
from onebit.errors import NotNowError, OnebitError, UsageError, did_you_mean

_READ_ONLY = ("/usr", "/etc", "/boot", "/efi")
_FORCE = "Move it away, pick another --name, or add --force."


@dataclass(frozen=True)
class Request:
    target: Target
    name: str | None = None
    socket: bool = False
    system: bool = False
    run_as: str | None = None


@dataclass(frozen=True)
class Made:
    name: str
    files: dict[str, str]
    """Text by file name."""
    warnings: tuple[tuple[str, str], ...]

    @property
    def to_enable(self) -> str:
        return list(self.files)[-1]


def is_file_name(profile: str) -> bool:
    return profile.lower().endswith((".yaml", ".yml"))


def short_name(profile: str) -> str:
    """Needs no file, so what was installed can be removed after its profile."""
    return Path(profile).stem if is_file_name(profile) else profile


def unit_name(request: Request) -> str:
    target = request.target
    if target.worker and (target.everything or request.socket or len(target.profiles) > 1):
        raise UsageError("A worker takes one profile at most, and no --all or --socket.", "Leave those out.")
    if request.name is None:
        parts = ["worker"] * target.worker + ["all"] * target.everything + [*map(short_name, target.profiles)]
        return owned.slug("-".join(["onebit", *parts]))
    name = request.name.removesuffix(".service").removesuffix(".socket")
    if not re.fullmatch(r"\w[\w.-]{0,199}", name, re.ASCII):
        raise UsageError(
            f"{request.name!r} cannot be the name of a unit.",
            "Use up to 200 ASCII letters, digits, dots, dashes and underscores.",
        )
    return name


def _user(request: Request) -> pwd.struct_passwd | None:
    if request.system != (request.run_as is not None):
        raise UsageError(
            "--system and --run-as go together.",
            "Give `--system --run-as USER` for a system unit, or neither for a unit of your own.",
        )
    if request.run_as is None:
        return None
    with suppress(KeyError, ValueError, OverflowError):
        return (
            pwd.getpwuid(int(request.run_as)) if request.run_as.isdecimal() else pwd.getpwnam(request.run_as)
        )
    near = did_you_mean(request.run_as, (each.pw_name for each in pwd.getpwall()))
    raise UsageError(
        f"There is no user named {request.run_as!r}.",
        f"{near}`sudo useradd --system --create-home NAME` makes one.",
    )


def gpu_groups() -> dict[str, int]:
    """Those that exist, since a unit that names a missing group does not start."""
    found = []
    for name in ("render", "video"):
        with suppress(KeyError):
            found.append(grp.getgrnam(name))
    for node in (Path("/dev/kfd"), *sorted(Path("/dev/dri").glob("renderD*"))):
        with suppress(KeyError, OSError):
            found.append(grp.getgrgid(node.stat().st_gid))
    return {group.gr_name: group.gr_gid for group in found if group.gr_gid}


def search_path(target: Target) -> dict[str, str]:
    """PATH, when `llama_server` may be a bare name that this shell finds and a bare PATH would not."""
    found = [
        os.path.dirname(program)
        for program in gather(target, plan=False).programs
        if os.path.abspath(shutil.which(name := os.path.basename(program)) or "/") == program
        and shutil.which(name, path=environment.DEFAULT_PATH) != program
    ]
    return {"PATH": ":".join([*dict.fromkeys(found), environment.DEFAULT_PATH])} if found else {}


def _credential(facts: Facts, target: Target) -> str | None:
    usable = facts.api_key_file and not target.worker and units.fits_credential(facts.api_key_file)
    return facts.api_key_file if usable else None


@contextmanager
def _lent(key_file: str | None, user: pwd.struct_passwd | None) -> Iterator[dict[str, str]]:
    """Does for planning what LoadCredential= does for the unit, so only root need read the key file."""
    if not key_file or not user or os.geteuid():
        yield {}
        return
    keys.load(key_file)
    with tempfile.TemporaryDirectory(prefix="onebit-credential-", dir="/tmp") as folder:
        copy = Path(folder, keys.CREDENTIAL)
        copy.touch(0o400)
        copy.write_bytes(Path(key_file).read_bytes())
        os.chown(copy, user.pw_uid, user.pw_gid)
        os.chmod(folder, 0o711)
        yield {"CREDENTIALS_DIRECTORY": folder}


def _description(target: Target, facts: Facts) -> str:
    served = "all models" if target.everything else ", ".join(map(short_name, facts.profiles))
    title = f"onebit {'worker' if target.worker else 'server'}{served and f' for {served}'}"
    return f"{title}: {facts.description}"[:200] if facts.description else title[:200]


def _warnings(target: Target, facts: Facts, variables: dict[str, str]) -> Iterator[tuple[str, str]]:
    yield from dict.fromkeys((message, hint) for message, hint in facts.warnings)
    if os.environ.get(keys.VARIABLE) and not target.worker:
        result = f"only those in {facts.api_key_file}" if facts.api_key_file else "no key"
        yield (
            f"{keys.VARIABLE} is never written into a unit, so this one will ask for {result}.",
            "Put the key in a file, and name that as `api_key_file` in the profile.",
        )
    if steering := [name for name in variables if environment.steers_engine(name)]:
        yield (
            f"The unit keeps {', '.join(steering)} as exported in this shell.",
            "Unset what it should not keep, and install again.",
        )


def make(request: Request, plan: bool) -> Made:
    name, user = unit_name(request), _user(request)
    typed = request.target.profiles
    located = (
        os.path.abspath(each) if is_file_name(each) and os.path.exists(each) else each for each in typed
    )
    target = replace(request.target, profiles=tuple(dict.fromkeys(located)))
    other = user if user and user.pw_uid != os.geteuid() else None
    variables = environment.carried(other) | ({} if other else search_path(target))
    groups = gpu_groups() if user else {}
    passing: list[tuple[str, str]] = []
    try:
        facts = probe(target, False, variables, user, tuple(groups.values()))
    except UnreachableError as error:
        if plan or not user:
            raise
        facts = probe(target, False, {"HOME": user.pw_dir} | variables)
        passing.append((error.message, error.hint))
    if plan:
        try:
            with _lent(_credential(facts, target), user) as lent:
                facts = probe(target, True, variables | lent, user, tuple(groups.values()))
        except NotNowError as error:
            passing.append((error.message, "The unit will keep trying until that has passed."))
    account = None
    if user:
        closed = [each for each in facts.folders if any(map(Path(each).is_relative_to, _READ_ONLY))]
        account = units.Account(
            user=user.pw_name if re.fullmatch(r"[a-z_][\w-]*", user.pw_name, re.ASCII) else str(user.pw_uid),
            root=user.pw_uid == 0,
            groups=tuple(groups),
            key_file=_credential(facts, target),
            writable=tuple(dict.fromkeys(os.path.dirname(each) for each in closed)),
        )
    words = ["worker" if target.worker else "serve", *["--all"] * target.everything]
    words += [word for profile in dict.fromkeys(facts.profiles) for word in ("--profile", profile)]
    unit = units.Unit(
        name=name,
        description=_description(target, facts),
        command=environment.onebit_command(*words),
        environment=variables,
        host=facts.host,
        port=facts.port,
        drain_seconds=facts.drain_timeout,
        reloads=not target.worker,
        socket=request.socket,
        account=account,
    )
    return Made(name, units.render(unit), (*passing, *_warnings(target, facts, variables)))


def _paths(name: str, manager: Manager) -> list[Path]:
    """The socket first: stopped later, it could start the service again."""
    return [manager.folder / f"{name}.{kind}" for kind in ("socket", "service")]


def _demand_access(manager: Manager) -> None:
    nearest = next(folder for folder in (manager.folder, *manager.folder.parents) if folder.exists())
    if not os.access(nearest, os.W_OK):
        again = f"sudo {shlex.join(environment.onebit_command())} service ..."
        hint = f"Run it as root: `{again}`." if manager.system else "Check its owner and permissions."
        raise UsageError(f"You cannot write to {nearest}.", hint)


def _remove(paths: list[Path], manager: Manager) -> None:
    if paths:
        manager.ask("stop", *(path.name for path in paths))
    for path in paths:
        for link in manager.links_to(path):
            link.unlink()
        path.unlink()


def install(request: Request, manager: Manager, force: bool = False) -> Made:
    paths = _paths(unit_name(request), manager)
    _user(request)
    _demand_access(manager)
    # A socket of the same name starts this service, so it counts even when none is asked for.
    for path in () if force else paths:
        owned.demand_ours(path, _FORCE)
    made = make(request, plan=True)
    _remove([path for path in paths if path.name not in made.files and os.path.lexists(path)], manager)
    for path in paths:
        if path.name in made.files:
            owned.write(path, made.files[path.name])
    # A service that is still enabled would start at boot, and not wait for its new socket.
    for link in manager.links_to(paths[1]) if request.socket else ():
        link.unlink()
    try:
        manager.ask("daemon-reload")
    except OnebitError as error:
        return replace(made, warnings=(*made.warnings, (error.message, "The unit is written all the same.")))
    return made


def uninstall(request: Request, manager: Manager, force: bool = False) -> list[Path]:
    name = unit_name(request)
    paths = [path for path in _paths(name, manager) if os.path.lexists(path)]
    if not paths:
        ours = [each.stem for each in sorted(manager.folder.glob("*.service")) if _is_ours(each)]
        raise UsageError(
            f"There is no {name}.service in {manager.folder}.",
            f"Give --name with one of: {', '.join(ours)}." if ours else "onebit has installed no unit there.",
        )
    _demand_access(manager)
    for path in () if force else paths:
        owned.demand_ours(path, "Remove it yourself, or add --force.")
    _remove(paths, manager)
    manager.ask("daemon-reload")
    return paths


def _is_ours(path: Path) -> bool:
    with suppress(OSError, UsageError):
        return owned.state(path) in ("ours", "edited")
    return False
