"""The text of systemd units. No I/O."""

import ipaddress
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from onebit.config.secrets import CREDENTIAL
from onebit.errors import EngineError, RefusedError, UsageError
from onebit.manage.service.owned import one_line, sealed

_FINAL_EXITS = " ".join(str(kind.exit_code) for kind in (UsageError, RefusedError, EngineError))
_STOP_MARGIN = 90
_ADVICE = "# Make changes with `systemctl edit`: they then survive the next `onebit service install`."

# These need no mount namespace, which a user's manager can make only inside a user namespace.
_HARDENING = (
    "NoNewPrivileges=yes",
    "LockPersonality=yes",
    "RestrictNamespaces=yes",
    "RestrictRealtime=yes",
    "RestrictSUIDSGID=yes",
    "RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK",
    "SystemCallArchitectures=native",
)
# Left out on purpose: PrivateDevices and ProtectClock close the GPU nodes, ProtectHome and PrivateTmp hide
# models and caches, and MemoryDenyWriteExecute stops shader compilers.
_SYSTEM_HARDENING = (
    "ProtectSystem=full",
    "ProtectControlGroups=yes",
    "ProtectHostname=yes",
    "ProtectKernelLogs=yes",
    "ProtectKernelModules=yes",
    "ProtectKernelTunables=yes",
)


@dataclass(frozen=True)
class Account:
    """What only a system unit can have."""

    user: str
    root: bool = False
    groups: tuple[str, ...] = ()
    key_file: str | None = None
    writable: tuple[str, ...] = ()


@dataclass(frozen=True)
class Unit:
    name: str
    description: str
    command: Sequence[str]
    environment: Mapping[str, str]
    host: str
    port: int
    drain_seconds: float
    reload_command: Sequence[str] = ()
    """It is given the server's process id, and unlike a signal it fails when the reload does."""
    socket: bool = False
    account: Account | None = None


def _quote(word: str) -> str:
    """One word of a list, safe from splitting, escapes and specifiers."""
    if re.fullmatch(r"[\w@+=:,./-]+", word, re.ASCII):
        return word
    escaped = (
        each if each.isprintable() else "".join(f"\\x{byte:02x}" for byte in os.fsencode(each))
        for each in word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    )
    return f'"{"".join(escaped)}"'


def _words(line: str) -> list[str]:
    """Undoes `_quote` for each word of a list."""
    words = re.findall(rb'"((?:\\.|[^"\\])*)"|(\S+)', os.fsencode(line.replace("%%", "%")))
    escape = re.compile(rb"\\x([0-9a-f]{2})|\\(.)")
    return [
        os.fsdecode(escape.sub(lambda found: found[2] or bytes([int(found[1], 16)]), quoted or plain))
        for quoted, plain in words
    ]


def _command_line(command: Sequence[str]) -> str:
    """systemd refuses quotes and backslashes in a program's path, and reads `$` there in two ways."""
    if not command[0].isprintable() or re.search(r"""["'\\$]""", command[0]):
        command = through_env(command, {})
    return " ".join(_quote(word.replace("$", "$$")) for word in command)


def through_env(command: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    if "=" in command[0]:
        raise UsageError(
            f"{command[0]} cannot be started through env, because its path holds `=`.",
            "Install onebit in a folder with a plainer name.",
        )
    return ["/usr/bin/env", *(f"{name}={value}" for name, value in environment.items()), *command]


def _text(text: str) -> str:
    """A free-text value. A backslash at its end would swallow the next line."""
    return one_line(text).replace("%", "%%").rstrip("\\ ")


def _assignment(name: str, value: str) -> str:
    try:
        value.encode()
    except UnicodeError:
        raise UsageError(
            f"{name} is not valid UTF-8, and systemd would drop it.", "Rename the folder, or unset it."
        ) from None
    return f"Environment={_quote(f'{name}={value}')}"


def fits_credential(path: str) -> bool:
    """LoadCredential= knows no quoting."""
    return path.isprintable() and not path.endswith(("\\", " "))


def _listen_address(host: str, port: int) -> str:
    if not port:
        raise UsageError("A socket unit needs a fixed port, and the port is 0.", "Set `port` in the profile.")
    try:
        address = ipaddress.ip_address("127.0.0.1" if host.lower() == "localhost" else host)
    except ValueError:
        raise UsageError(
            f"A socket unit needs an IP address, and the host is {host}.", "Set `host` to an address."
        ) from None
    plain, _, scope = str(address).partition("%")
    return f"[{plain}]:{port}{scope and f'%%{scope}'}" if address.version == 6 else f"{plain}:{port}"


def _account(unit: Unit, account: Account) -> Iterable[str]:
    yield f"User={account.user}"
    if account.groups:
        yield f"SupplementaryGroups={' '.join(account.groups)}"
    if account.key_file:
        yield f"LoadCredential={CREDENTIAL}:{account.key_file.replace('%', '%%')}"
    yield from _SYSTEM_HARDENING
    yield from (f"ReadWritePaths={_quote('-' + folder)}" for folder in account.writable)
    # Without capabilities, root could not read the models of other users.
    if not account.root:
        needed = "CAP_NET_BIND_SERVICE" if 0 < unit.port < 1024 and not unit.socket else ""
        yield f"CapabilityBoundingSet={needed}"
        if needed:
            yield f"AmbientCapabilities={needed}"


def _file(*lines: str) -> str:
    return sealed("\n".join((_ADVICE, *lines, "")))


def _service_text(unit: Unit) -> str:
    socket = f"{unit.name}.socket"
    target = "multi-user.target" if unit.account else "default.target"
    network = ("Wants=network-online.target", "After=network-online.target remote-fs.target")
    return _file(
        "[Unit]",
        f"Description={_text(unit.description)}",
        *(network if unit.account else ()),
        *((f"Requires={socket}", f"After={socket}") if unit.socket else ()),
        "# Restarts at RestartSec never reach this limit. A socket that keeps starting a bad setup does.",
        "StartLimitIntervalSec=120",
        "StartLimitBurst=15",
        "",
        "[Service]",
        "Type=notify",
        f"ExecStart={_command_line(unit.command)}",
        *((f"ExecReload={_command_line(unit.reload_command)} $MAINPID",) if unit.reload_command else ()),
        *(_assignment(name, value) for name, value in unit.environment.items()),
        "WorkingDirectory=/",
        # systemd deletes this folder at a stop, so it may not be the `onebit` folder that shells use.
        f"RuntimeDirectory={unit.name}.run",
        "RuntimeDirectoryMode=0700",
        f"SyslogIdentifier={unit.name}",
        "",
        "# onebit extends the start for as long as a load makes progress.",
        "TimeoutStartSec=120",
        f"TimeoutStopSec={math.ceil(unit.drain_seconds) + _STOP_MARGIN}",
        "WatchdogSec=60",
        "Restart=on-failure",
        "RestartSec=10",
        "# Bad settings, a refusal and an engine that cannot start do not pass by themselves.",
        f"RestartPreventExitStatus={_FINAL_EXITS}",
        "# onebit drains and stops its engines itself, and replaces one that the kernel kills.",
        "KillMode=mixed",
        "OOMPolicy=continue",
        "",
        *(() if unit.account else ("# A user unit gets at most the hard limits of its manager.",)),
        "LimitMEMLOCK=infinity",
        "LimitNOFILE=65536",
        "LimitCORE=0",
        *_HARDENING,
        *(_account(unit, unit.account) if unit.account else ()),
        "",
        "[Install]",
        f"Also={socket}" if unit.socket else f"WantedBy={target}",
    )


def _socket_text(unit: Unit) -> str:
    return _file(
        "[Unit]",
        f"Description={_text(unit.description)} (socket)",
        "",
        "[Socket]",
        f"ListenStream={_listen_address(unit.host, unit.port)}",
        "FreeBind=yes",
        "NoDelay=yes",
        "",
        "[Install]",
        "WantedBy=sockets.target",
    )


def render(unit: Unit) -> dict[str, str]:
    """The text of each file, by its name."""
    files = {f"{unit.name}.service": _service_text(unit)}
    return files | {f"{unit.name}.socket": _socket_text(unit)} if unit.socket else files


def parse(name: str, text: str) -> Unit:
    """Undoes `render`, also that of an earlier release, given the service's text and its socket's.

    A unit that was edited beyond recognition raises ValueError.
    """

    def values(key: str) -> list[str]:
        return re.findall(rf"^{key}=(.*)", text, re.MULTILINE)

    def words(key: str) -> list[str]:
        return [word for value in values(key) for word in _words(value)]

    def free_text(key: str) -> str:
        return "".join(values(key)[:1]).replace("%%", "%")

    command, listen = [word.replace("$$", "$") for word in words("ExecStart")], free_text("ListenStream")
    address, percent, scope = listen.partition("%")
    host, _, port = address.rpartition(":")
    account = Account(
        user=free_text("User"),
        root=not values("CapabilityBoundingSet"),
        groups=tuple(words("SupplementaryGroups")),
        key_file=free_text("LoadCredential").partition(":")[2] or None,
        writable=tuple(folder.removeprefix("-") for folder in words("ReadWritePaths")),
    )
    return Unit(
        name=name,
        description=free_text("Description"),
        command=command[1:] if command[:1] == ["/usr/bin/env"] else command,
        environment=dict(word.split("=", 1) for word in words("Environment")),
        host=host.strip("[]") + percent + scope,
        # Without a socket, all that shows of the port is whether it needs a privilege.
        port=int(port or bool(values("AmbientCapabilities"))),
        drain_seconds=int(free_text("TimeoutStopSec")) - _STOP_MARGIN,
        socket=bool(listen),
        account=account if account.user else None,
    )
