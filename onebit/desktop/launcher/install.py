"""Making, installing and removing launcher entries."""

import os
from contextlib import suppress
from pathlib import Path

from onebit.desktop import environment, owned
from onebit.desktop.launcher import entries
from onebit.desktop.launcher.session import ICON
from onebit.desktop.setups import Caution, Selection, check_key, folders_needed_on_path, short_name, summarise
from onebit.errors import OnebitError, UsageError


def _data() -> Path:
    return owned.xdg_folder("XDG_DATA_HOME", ".local/share")


def entry_path(profile: str) -> Path:
    return _data() / "applications" / f"onebit-{owned.slug(short_name(profile))}.desktop"


def icon_path() -> Path:
    return _data() / "icons/hicolor/scalable/apps/onebit.svg"


def render_entry(profile: str) -> tuple[str, list[Caution]]:
    summary = summarise(Selection((profile,)), plan=False)
    name, variables = short_name(summary.profiles[0]), environment.carried()
    if folders_needed_on_path(summary):
        # All of it, since a click also starts the browser, which may lie anywhere on the user's PATH.
        variables["PATH"] = os.environ["PATH"]
    entry = entries.DesktopEntry(
        title=f"{name} (onebit)",
        comment=summary.description or f"Serve {name} and open its dashboard",
        icon=str(icon_path()),
        command=environment.onebit_command("launcher"),
        profile=summary.profiles[0],
        environment=variables,
    )
    return entries.render(entry), check_key(summary)


def _cautions(profile: str) -> list[Caution]:
    try:
        summarise(Selection((profile,)), plan=True)
    except OnebitError as error:
        return [Caution(f"As things are, a click will fail: {error.message}", error.hint)]
    return []


def install(profile: str, force: bool = False) -> tuple[list[Path], list[Caution]]:
    """The files written, and cautions. An icon that the user put in our place is used as it is."""
    (text, about_keys), path = render_entry(profile), entry_path(profile)
    if not force:
        owned.check_is_ours(path, "Move it away, or add --force.")
    cautions, written = _cautions(profile) + about_keys, [path]
    if owned.state(icon_path()) in ("absent", "ours"):
        owned.write(icon_path(), owned.sealed(ICON.read_text(), xml=True))
        written.append(icon_path())
    owned.write(path, text)
    return written, cautions


def uninstall(profile: str, force: bool = False) -> list[Path]:
    """The icon goes with the last entry."""
    path = entry_path(profile)
    if not os.path.lexists(path):
        raise UsageError(
            f"There is no launcher entry for {profile}: {path} does not exist.",
            f"onebit's entries are the files onebit-*.desktop in {path.parent}.",
        )
    if not force:
        owned.check_is_ours(path, "Remove it yourself, or add --force.")
    path.unlink()
    with suppress(UsageError):
        if not any(path.parent.glob("onebit-*.desktop")) and owned.state(icon_path()) == "ours":
            icon_path().unlink()
            return [path, icon_path()]
    return [path]
