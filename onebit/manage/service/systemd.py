"""Making, installing and removing systemd units."""

import grp
import os
import pwd
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from onebit.config import keys, secrets
from onebit.errors import NotNowError, OnebitError, UsageError, did_you_mean
from onebit.manage.service import environment, owned, unit_files
from onebit.manage.service.rehearsal import CannotRunError, rehearse
from onebit.manage.service.setups import (
    Caution,
    Selection,
    Summary,
    check_key,
    folders_needed_on_path,
    is_file_name,
    short_name,
    summarise,
)
from onebit.server.background import onebit_command

_READ_ONLY = ("/usr", "/etc", "/boot", "/efi")
_SYSTEMCTL_SECONDS = 600
_NOT_LOADED = 5
"""What `systemctl stop` exits with for a unit that is too broken to be running."""


@dataclass(frozen=True)
class UnitOptions:
    selection: Selection
    name: str | None = None
    socket: bool = False
    system: bool = False
    run_as: str | None = None


@dataclass(frozen=True)
class RenderedUnits:
    name: str
    files: dict[str, str]
    """Text by file name."""
    cautions: list[Caution]

    @property
    def to_enable(self) -> str:
        return list(self.files)[-1]


def _unit_name(options: UnitOptions) -> str:
    selection = options.selection
    if selection.worker and (selection.everything or options.socket or len(selection.profiles) > 1):
        raise UsageError("A worker takes one profile at most, and no --all or --socket.", "Leave those out.")
    if options.name is None:
        stem = "onebit-worker" if selection.worker else "onebit-all" if selection.everything else "onebit"
        return owned.slug("-".join([stem, *map(short_name, selection.profiles)]))
    name = options.name.removesuffix(".service").removesuffix(".socket")
    if not re.fullmatch(r"\w[\w.-]{0,199}", name, re.ASCII):
        raise UsageError(
            f"{options.name!r} cannot be the name of a unit.",
            "Use up to 200 ASCII letters, digits, dots, dashes and underscores.",
        )
    return name


def _user(options: UnitOptions) -> pwd.struct_passwd | None:
    if options.system != (options.run_as is not None):
        raise UsageError(
            "--system and --run-as go together.",
            "Give `--system --run-as USER` for a system unit, or neither for a unit of your own.",
        )
    if options.run_as is None:
        return None
    with suppress(KeyError, ValueError, OverflowError):
        return (
            pwd.getpwuid(int(options.run_as)) if options.run_as.isdecimal() else pwd.getpwnam(options.run_as)
        )
    near = did_you_mean(options.run_as, (each.pw_name for each in pwd.getpwall()))
    raise UsageError(
        f"There is no user named {options.run_as!r}.",
        f"{near}`sudo useradd --system --create-home NAME` makes one.",
    )


def _gpu_groups() -> dict[str, int]:
    """Those that exist, since a unit that names a missing group does not start."""
    found = []
    for name in ("render", "video"):
        with suppress(KeyError):
            found.append(grp.getgrnam(name))
    for node in (Path("/dev/kfd"), *sorted(Path("/dev/dri").glob("renderD*"))):
        with suppress(KeyError, OSError):
            found.append(grp.getgrgid(node.stat().st_gid))
    return {group.gr_name: group.gr_gid for group in found if group.gr_gid}


def _credential(summary: Summary, selection: Selection) -> str | None:
    """The key file, if systemd is to read it for the unit."""
    key_file = summary.api_key_file
    return key_file if key_file and not selection.worker and unit_files.fits_credential(key_file) else None


@contextmanager
def _temporary_credential(key_file: str | None, user: pwd.struct_passwd | None) -> Iterator[dict[str, str]]:
    """Does for planning what LoadCredential= does for the unit, so only root need read the key file."""
    if not key_file or not user or os.geteuid() != 0:
        yield {}
        return
    keys.secret_to_send(key_file)  # For its errors.
    with tempfile.TemporaryDirectory(prefix="onebit-credential-", dir="/tmp") as folder:
        copy = Path(folder, secrets.CREDENTIAL)
        copy.touch(0o400)
        copy.write_bytes(Path(key_file).read_bytes())
        os.chown(copy, user.pw_uid, user.pw_gid)
        os.chmod(folder, 0o711)
        yield {"CREDENTIALS_DIRECTORY": folder}


def _description(selection: Selection, summary: Summary) -> str:
    served = "all models" if selection.everything else ", ".join(map(short_name, summary.profiles))
    title = "onebit worker" if selection.worker else "onebit server"
    if served:
        title += f" for {served}"
    return f"{title}: {summary.description}"[:200] if summary.description else title[:200]


def _cautions(selection: Selection, summary: Summary, variables: dict[str, str]) -> Iterator[Caution]:
    yield from summary.cautions
    if not selection.worker:
        yield from check_key(summary)
    if steering := [name for name in variables if environment.steers_engine(name)]:
        yield Caution(
            f"The unit keeps {', '.join(steering)} as exported in this shell.",
            "Unset what it should not keep, and install again.",
        )


def _variables(selection: Selection, user: pwd.struct_passwd | None) -> dict[str, str]:
    if user and user.pw_uid != os.geteuid():
        return environment.carried(user)
    variables = environment.carried()
    if folders := folders_needed_on_path(summarise(selection, plan=False)):
        variables["PATH"] = ":".join([*folders, environment.DEFAULT_PATH])
    return variables


def _summary(
    selection: Selection, plan: bool, variables: dict[str, str], user: pwd.struct_passwd | None
) -> Summary:
    """Reads the settings as the unit will, and with `plan` plans them. A trouble that may pass is only a caution."""
    groups = tuple(_gpu_groups().values()) if user else ()
    try:
        summary = rehearse(selection, variables, user, groups)
    except CannotRunError as error:
        if plan or not user:
            raise
        summary = rehearse(selection, {"HOME": user.pw_dir} | variables)
        return replace(summary, cautions=[Caution(error.message, error.hint)])
    if not plan:
        return summary
    try:
        with _temporary_credential(_credential(summary, selection), user) as credential:
            return rehearse(selection, variables | credential, user, groups, plan=True)
    except NotNowError as error:
        retries = Caution(error.message, "The unit will keep trying until that has passed.")
        return replace(summary, cautions=[retries])


def check_can_run(unit: unit_files.Unit) -> None:
    """Raises if the user of a system unit cannot run this onebit. Its settings are not the question."""
    try:
        if unit.account:
            rehearse(
                Selection(),
                unit.environment,
                _user(UnitOptions(Selection(), system=True, run_as=unit.account.user)),
            )
    except OnebitError as error:
        if isinstance(error, CannotRunError):
            raise


def _account(user: pwd.struct_passwd, summary: Summary, selection: Selection) -> unit_files.Account:
    read_only = [each for each in summary.written_folders if any(map(Path(each).is_relative_to, _READ_ONLY))]
    return unit_files.Account(
        user=user.pw_name if re.fullmatch(r"[a-z_][\w-]*", user.pw_name, re.ASCII) else str(user.pw_uid),
        root=user.pw_uid == 0,
        groups=tuple(_gpu_groups()),
        key_file=_credential(summary, selection),
        writable=tuple(dict.fromkeys(os.path.dirname(each) for each in read_only)),
    )


def render_units(options: UnitOptions, plan: bool) -> RenderedUnits:
    name, user = _unit_name(options), _user(options)
    located = (
        os.path.abspath(each) if is_file_name(each) and os.path.exists(each) else each
        for each in options.selection.profiles
    )
    selection = replace(options.selection, profiles=tuple(dict.fromkeys(located)))
    variables = _variables(selection, user)
    summary = _summary(selection, plan, variables, user)
    words = ["worker" if selection.worker else "serve"]
    if selection.everything:
        words.append("--all")
    for profile in dict.fromkeys(summary.profiles):
        words += ["--profile", profile]
    unit = unit_files.Unit(
        name=name,
        description=_description(selection, summary),
        command=onebit_command(*words),
        environment=variables,
        host=summary.host,
        port=summary.port,
        drain_seconds=summary.drain_timeout,
        reload_command=() if selection.worker else onebit_command("reload", "--pid"),
        socket=options.socket,
        account=_account(user, summary, selection) if user else None,
    )
    return RenderedUnits(name, unit_files.render(unit), list(_cautions(selection, summary, variables)))


@dataclass(frozen=True)
class Manager:
    """The system's systemd, or the user's."""

    system: bool
    folder: Path
    running: bool

    def _argv(self, *args: str, program: str = "systemctl") -> list[str]:
        return [program, *(() if self.system else ("--user",)), *args]

    def as_typed(self, *args: str, program: str = "systemctl") -> str:
        """A command for the user to type."""
        return ("sudo " if self.system else "") + shlex.join(self._argv(*args, program=program))

    def run(self, *args: str) -> None:
        """Runs systemctl. Does nothing without a running manager, as in an image that is being built."""
        if not self.running:
            return
        words = self._argv(*args)
        try:
            done = subprocess.run(
                words,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_SYSTEMCTL_SECONDS,
            )
            failed = done.returncode not in (0, _NOT_LOADED)
            problem = failed and (done.stderr.strip() or f"status {done.returncode}")
        except (OSError, subprocess.TimeoutExpired) as error:
            problem = str(error)
        if problem:
            raise OnebitError(f"`{shlex.join(words)}` failed: {problem}", "Mend that, and run this again.")

    def is_active(self, name: str) -> bool:
        with suppress(OnebitError):
            self.run("is-active", name)
            return self.running
        return False

    def links_to(self, unit: Path) -> list[Path]:
        """What `systemctl enable` made."""
        links = self.folder.glob(f"*.wants/{unit.name}")
        return [link for link in links if link.is_symlink() and link.resolve() == unit.resolve()]


def find_manager(system: bool) -> Manager:
    if system:
        return Manager(system, Path("/etc/systemd/system"), running=os.path.isdir("/run/systemd/system"))
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    running = bool(runtime) and os.path.exists(f"{runtime}/systemd/private")
    return Manager(system, owned.xdg_folder("XDG_CONFIG_HOME", ".config") / "systemd/user", running)


def _paths(name: str, manager: Manager) -> list[Path]:
    """The socket first: stopped later, it could start the service again."""
    return [manager.folder / f"{name}.{kind}" for kind in ("socket", "service")]


def _check_writable(manager: Manager) -> None:
    nearest = next(folder for folder in (manager.folder, *manager.folder.parents) if folder.exists())
    if not os.access(nearest, os.W_OK):
        again = f"sudo {shlex.join(onebit_command())} service ..."
        hint = f"Run it as root: `{again}`." if manager.system else "Check its owner and permissions."
        raise UsageError(f"You cannot write to {nearest}.", hint)


def _remove(paths: list[Path], manager: Manager) -> None:
    if paths:
        manager.run("stop", *(path.name for path in paths))
    for path in paths:
        for link in manager.links_to(path):
            link.unlink()
        path.unlink()


def install(options: UnitOptions, manager: Manager, force: bool = False) -> RenderedUnits:
    paths = _paths(_unit_name(options), manager)
    _user(options)  # A mistake in the options is named before a lack of permission.
    _check_writable(manager)
    # A socket of the same name starts this service, so it counts even when none is asked for.
    for path in () if force else paths:
        owned.check_is_ours(path, "Move it away, pick another --name, or add --force.")
    rendered = render_units(options, plan=True)
    _remove([path for path in paths if path.name not in rendered.files and os.path.lexists(path)], manager)
    for path in paths:
        if path.name in rendered.files:
            owned.write(path, rendered.files[path.name])
    # A service that is still enabled would start at boot, and not wait for its new socket.
    for link in manager.links_to(paths[1]) if options.socket else ():
        link.unlink()
    try:
        manager.run("daemon-reload")
    except OnebitError as error:
        rendered.cautions.append(Caution(error.message, "The unit is written all the same."))
    return rendered


def uninstall(options: UnitOptions, manager: Manager, force: bool = False) -> list[Path]:
    name = _unit_name(options)
    paths = [path for path in _paths(name, manager) if os.path.lexists(path)]
    if not paths:
        ours = [each.stem for each in sorted(manager.folder.glob("*.service")) if owned.has_seal(each)]
        raise UsageError(
            f"There is no {name}.service in {manager.folder}.",
            f"Give --name with one of: {', '.join(ours)}." if ours else "onebit has installed no unit there.",
        )
    _check_writable(manager)
    for path in () if force else paths:
        owned.check_is_ours(path, "Remove it yourself, or add --force.")
    _remove(paths, manager)
    manager.run("daemon-reload")
    return paths
