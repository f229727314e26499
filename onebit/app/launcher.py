"""Making, installing and removing launcher entries."""

import os
from contextlib import suppress
from pathlib import Path

from onebit.app.service import search_path, short_name
from onebit.app.service_probe import Target, gather
from onebit.config import keys
from onebit.desktop import entries, environment, owned
from onebit.desktop.session import ICON
from onebit.errors import OnebitError, UsageError


def _data() -> Path:
    return owned.xdg_folder("XDG_DATA_HOME", ".local/share")


def entry_path(profile: str) -> Path:
    return _data() / "applications" / f"onebit-{owned.slug(short_name(profile))}.desktop"


def icon_path() -> Path:
    return _data() / "icons/hicolor/scalable/apps/onebit.svg"


def make(profile: str) -> str:
    target = Target((profile,))
    facts = gather(target, plan=False)
    name = short_name(facts.profiles[0])
    entry = entries.Entry(
        title=f"{name} (onebit)",
        comment=facts.description or f"Serve {name} and open its dashboard",
        icon=str(icon_path()),
        command=environment.onebit_command("launcher"),
        profile=facts.profiles[0],
        environment=environment.carried() | _path(search_path(target)),
    )
    return entries.render(entry)


def _path(needed: dict[str, str]) -> dict[str, str]:
    """A click also starts the browser, which may lie anywhere on the user's PATH."""
    return {"PATH": os.environ["PATH"]} if needed else {}


def _warnings(profile: str) -> list[tuple[str, str]]:
    found = []
    try:
        gather(Target((profile,)), plan=True)
    except OnebitError as error:
        found.append((f"As things are, a click will fail: {error.message}", error.hint))
    if os.environ.get(keys.VARIABLE):
        hint = "Put the key in a file, and name that as `api_key_file` in the profile."
        found.append((f"{keys.VARIABLE} is never written into an entry.", hint))
    return found


def install(profile: str, force: bool = False) -> tuple[list[Path], list[tuple[str, str]]]:
    """The files written, and warnings. An icon that the user put in our place is used as it is."""
    text, path = make(profile), entry_path(profile)
    if not force:
        owned.demand_ours(path, "Move it away, or add --force.")
    warnings, written = _warnings(profile), [path]
    if owned.state(icon_path()) in ("absent", "ours"):
        owned.write(icon_path(), owned.sealed(ICON.read_text(), xml=True))
        written.append(icon_path())
    owned.write(path, text)
    return written, warnings


def uninstall(profile: str, force: bool = False) -> list[Path]:
    """The icon goes with the last entry."""
    path = entry_path(profile)
    if not os.path.lexists(path):
        raise UsageError(
            f"There is no launcher entry for {profile}: {path} does not exist.",
            f"onebit's entries are the files onebit-*.desktop in {path.parent}.",
        )
    if not force:
        owned.demand_ours(path, "Remove it yourself, or add --force.")
    path.unlink()
    with suppress(UsageError):
        if not any(path.parent.glob("onebit-*.desktop")) and owned.state(icon_path()) == "ours":
            icon_path().unlink()
            return [path, icon_path()]
    return [path]
