"""The files named config.ini, whose settings newer engines apply wherever they get no flag."""

import configparser
import os
from collections.abc import Mapping
from pathlib import Path

from onebit.config.yamlfile import read_text
from onebit.errors import UsageError
from onebit.host.machine import sysroot

_NAME = "llama.cpp/config.ini"


def user_config(env: Mapping[str, str]) -> Path | None:
    path = Path(env.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / _NAME
    return path if os.path.exists(path) else None


def system_config() -> dict[str, Path]:
    """Gives each key that the machine's file sets for every model. Unlike the user's, it cannot be hidden."""
    path = sysroot() / "etc" / _NAME
    if not os.path.exists(path):
        return {}
    parser = configparser.RawConfigParser(strict=False, allow_no_value=True)
    try:
        parser.read_string("\n".join(["[default]", *map(str.strip, read_text(path).split("\n"))]))
    except configparser.Error:
        raise UsageError(f"{path}, which the engine reads, is no INI file.", "Mend or remove it.") from None
    return {key: path for name in ("default", "*") if name in parser for key in parser[name]}
