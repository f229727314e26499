"""Changing one key of config.yaml while every other line, comments included, stays as typed."""

from typing import Any

from onebit.config import folders, yamlfile
from onebit.config.files import FORMAT, locked, read_text, write_atomic
from onebit.config.layers import DEFAULT, Layer, displaced_by, from_entries, normal_key
from onebit.errors import UsageError


def set_key(key: str, value: Any) -> None:
    """Store a parsed value; None removes the key."""
    path = folders.config_file()
    if key == "extends":
        raise UsageError(
            "config.yaml cannot extend a profile.", "Use `onebit profile save NAME --profile BASE`."
        )
    with locked(folders.state_dir() / "config.lock"):
        text = read_text(path) if path.exists() else f"format: {FORMAT}\n"
        entries = yamlfile.parse(text, path)
        replaced_keys = (key, displaced_by(key, value) or f"no_{key}")
        replaced = [entry for entry in entries if normal_key(entry.key) in replaced_keys]
        expected = dict(from_entries([e for e in entries if e not in replaced], path).values)

        lines = text.removesuffix("\n").split("\n") if text else []
        for entry in reversed(replaced):
            del lines[entry.line - 1 : entry.last_line]
        if value is not None:
            expected[key] = value
            at = replaced[0].line - 1 if replaced else len(lines)
            lines[at:at] = yamlfile.dump({key: value}).removesuffix("\n").split("\n")
        edited = "".join(f"{line}\n" for line in lines)

        try:
            intact = from_entries(yamlfile.parse(edited, path), path).values == expected
        except UsageError:
            intact = False
        if not intact:
            raise UsageError(
                f"{path} is laid out in a way that onebit cannot edit safely.", "Edit it by hand."
            )
        write_atomic(path, edited, Layer(DEFAULT, expected).file_mode)
