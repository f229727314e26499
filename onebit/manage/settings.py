"""Changing config.yaml or a profile, by key or in an editor. Nothing is stored before it is checked."""

import os
import shlex
import shutil
import signal
import subprocess
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from onebit.builds import store
from onebit.config import editing, profiles
from onebit.config.editing import ABSENT, KeyPath
from onebit.config.files import PRIVATE, read_text, write_atomic
from onebit.config.layers import Origin, Stack
from onebit.config.presets import check_fields
from onebit.config.profiles import SettingsFile
from onebit.engines.llama.planning.apply_rules import check_ignored
from onebit.engines.llama.planning.request import lift
from onebit.errors import OnebitError, UsageError
from onebit.host import instances


def check(stack: Stack) -> None:
    """Finds the mistakes in the strongest layer that need no model or device to show."""
    own = stack.layers[-1]
    other_kinds = [each.name for each in store.list_engines() if each.kind != store.LLAMA]
    if own.source.origin is Origin.CONFIG or stack.settings.engine not in other_kinds:
        lift(Stack((own,)))
    check_ignored(own.values.get("ignore_rule") or ())
    check_fields(own.values.get("presets") or {}, only_known=False)


def with_absolute_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    """Makes the files among `args` and `extends` absolute, so that they are found from any folder."""
    absolute = dict(values)
    if args := values.get("args"):
        absolute["args"] = tuple(os.path.abspath(word) if os.path.isfile(word) else word for word in args)
    if bases := values.get("extends"):
        absolute["extends"] = tuple(
            str(profiles.find(base)) if "/" in base or os.path.isfile(base) else base for base in bases
        )
    return absolute


def change_key(file: SettingsFile, keys: KeyPath, words: Sequence[str]) -> bool:
    """No words remove the key. Gives whether the file changed."""
    key, raw = keys[0], editing.raw_value(keys, words) if words else ABSENT

    def edit(text: str) -> str:
        old = None
        if len(keys) > 1:
            stack = file.stack(text)
            # A file's presets replace its base's whole, so the first change copies those.
            old = stack.settings.presets if key == "presets" else stack.layers[-1].values.get(key)
        value = editing.changed_value(old, keys, raw)
        if len(keys) > 1 and value == old:
            return text
        if value is not ABSENT:
            value = with_absolute_paths({key: value})[key]
        return editing.with_value(text, file.path, keys, value)

    return file.change(edit, check)


def _run_editor(draft: Path) -> None:
    fallback = next(filter(shutil.which, ("editor", "nano")), "vi")
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or fallback
    # Ctrl-C is the editor's. A handler, unlike SIG_IGN, is not inherited.
    handler = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        status = subprocess.run([*shlex.split(editor), draft], check=False).returncode
    except (OSError, ValueError):
        raise UsageError(
            f"Cannot start the editor {editor!r}.", "Name another in VISUAL or EDITOR."
        ) from None
    finally:
        signal.signal(signal.SIGINT, handler)
    if status:
        raise OnebitError(f"The editor {editor!r} ended with status {status}.")


def edit_in_editor(file: SettingsFile, edit_again: Callable[[UsageError], bool]) -> bool:
    """The editor gets a draft. One that is not stored stays, and the next edit of the same text goes on with it."""
    before = file.text()
    draft = file.path.with_name(f".{file.path.stem}.{zlib.crc32(before.encode()):08x}.yaml")
    if not draft.exists():
        write_atomic(draft, before, PRIVATE)

    def edited(text: str) -> str:
        if text != before:
            raise OnebitError(f"Something else changed {file.path} while it was in the editor.")
        if not (after := read_text(draft)).strip() and before.strip():
            raise UsageError("The editor left the file empty.")
        return after

    try:
        while True:
            _run_editor(draft)
            try:
                changed = file.change(edited, check)
            except UsageError as error:
                if not edit_again(error):
                    raise
            else:
                draft.unlink()
                return changed
    except OnebitError as error:
        if draft.exists() and draft.read_bytes().strip() not in (before.encode().strip(), b""):
            resumes = " The next `edit` goes on with it." if file.text() == before else ""
            error.hint = (
                f"{error.hint} Nothing is stored, and your edit is kept in {draft}.{resumes}".lstrip()
            )
        else:
            draft.unlink(missing_ok=True)
        raise


def servers_using(file: SettingsFile) -> list[instances.Instance]:
    def uses(profile: str) -> bool:
        with suppress(UsageError):
            return any(layer.source == file.source for layer in profiles.chain(profile))
        return profile == file.source.name

    return [
        each
        for each in instances.running()
        if not each.trial and (file.source.origin is Origin.CONFIG or any(map(uses, each.profiles)))
    ]
