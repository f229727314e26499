"""API keys, from the environment, a file, or a systemd credential."""

import os
from pathlib import Path

from onebit.config.yamlfile import read_text
from onebit.errors import UsageError

VARIABLE = "ONEBIT_API_KEY"
CREDENTIAL = "onebit-api-key"
"""The name under which a unit passes its key file with LoadCredential=."""


def load(key_file: str | None) -> tuple[str, ...]:
    keys = [os.environ.get(VARIABLE, "").strip()]
    credentials = os.environ.get("CREDENTIALS_DIRECTORY")
    if credentials and Path(credentials, CREDENTIAL).exists():
        key_file = str(Path(credentials, CREDENTIAL))
    if key_file:
        lines = [line.strip() for line in read_text(Path(key_file)).split("\n")]
        found = [line for line in lines if line and not line.startswith("#")]
        if not found:
            raise UsageError(f"{key_file} holds no key.", "Put one key on each line.")
        keys += found
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise UsageError("An API key holds a character that HTTP cannot carry.", "Use printable ASCII only.")
    return tuple(key for key in keys if key)
