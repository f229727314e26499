"""Asking a Lucebox binary which flags it has. It has no version to go by, and its flags change often."""

import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from onebit.config.listings import listing
from onebit.errors import EngineError, NotNowError

_SECONDS = 20
_FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")


@dataclass(frozen=True)
class UsageText:
    flags: frozenset[str]
    variable_prefix: str


def parse_usage(text: str) -> UsageText | None:
    """None if the text is not Lucebox's. The variables were renamed together with the binary."""
    flags = frozenset(_FLAG.findall(text))
    if not re.search(r"Usage: .* <model\.gguf>", text) or not flags >= {"--host", "--port", "--max-ctx"}:
        return None
    return UsageText(flags, "LUCE_" if "LUCE_" in text or "luce_server" in text else "DFLASH_")


@listing
def read_usage(binary: Path, env: Mapping[str, str] | None = None) -> UsageText:
    """The exit status is not looked at: some builds end their usage text with 0, and some with 2."""
    try:
        done = subprocess.run(
            [binary, "--help"], env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        message = f"`{binary} --help` gave no answer in {_SECONDS} s."
        raise NotNowError(message, "The GPU driver may hang: see `dmesg`.") from None
    text = (done.stdout + done.stderr).decode(errors="replace")
    if usage := parse_usage(text):
        return usage
    last = text.strip().rpartition("\n")[2][:300]
    raise EngineError(
        f"{binary} did not print Lucebox's usage text. Its last line was: {last}",
        "Name luce_server or dflash_server, and check that it runs in your shell.",
    )
