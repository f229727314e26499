"""Reaching the person at the desktop: notifications, and opening a page or a file."""

import html
import json
import shutil
import subprocess
from pathlib import Path

from onebit.errors import OnebitError

ICON = Path(__file__).parents[2] / "gateway/static/icon.svg"
_NOTIFY_SECONDS = 10
_OPEN_SECONDS = 2
_LONGEST_BODY = 1500
_SERVICE = "org.freedesktop.Notifications"


def _variant(text: str) -> str:
    """gdbus parses each argument as a GVariant, whose strings have JSON's escapes."""
    return json.dumps(text, ensure_ascii=False)


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() or each == "\n" else " " for each in text)


def notify(summary: str, body: str = "", urgent: bool = False) -> bool:
    """Show a notification. False when nothing took it."""
    # A body is markup, and notify-send reads backslash escapes in it too.
    summary, body = _printable(summary), html.escape(_printable(body[:_LONGEST_BODY]), quote=False)
    send = ["notify-send", "--app-name=onebit", f"--icon={ICON}"]
    send += [f"--urgency={'critical' if urgent else 'normal'}", "--", summary, body.replace("\\", "\\\\")]
    call = ["gdbus", "call", "--session", "--dest", _SERVICE, "--object-path"]
    call += ["/org/freedesktop/Notifications", "--method", f"{_SERVICE}.Notify", "'onebit'", "uint32 0"]
    call += [*map(_variant, (str(ICON), summary, body)), "@as []"]
    call += [f"{{'urgency': <byte {2 if urgent else 1}>}}", "int32 -1"]
    for command in (send, call):
        try:
            subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_NOTIFY_SECONDS, check=True
            )
        except (OSError, subprocess.SubprocessError):
            continue
        return True
    return False


def show(target: str) -> None:
    """Open a URL or an absolute path in the user's own program."""
    for command in (["xdg-open"], ["gio", "open"]):
        if not shutil.which(command[0]):
            continue
        quiet = subprocess.DEVNULL
        opener = subprocess.Popen(
            [*command, target], stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True
        )
        try:
            if opener.wait(_OPEN_SECONDS) == 0:
                return
        except subprocess.TimeoutExpired:
            return  # Some openers become the browser.
    raise OnebitError(f"No program opened {target}.", "Open it yourself, or install xdg-utils and a browser.")
