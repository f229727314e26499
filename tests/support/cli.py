"""Running the installed command, as a user does."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.suggestions import check_suggestions

ONEBIT = str(Path(sys.executable).with_name("onebit"))


def onebit(*args, env=None, code=0, timeout=300, **options):
    """Run to the end, and demand an exit code (None: any) and no traceback."""
    options.setdefault("input", "")
    done = subprocess.run(
        [ONEBIT, *map(str, args)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert code is None or done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    assert "Traceback" not in done.stderr
    check_suggestions(done.stderr)
    return done


def onebit_json(*args, **options):
    args = list(args)
    args.insert(args.index("--") if "--" in args else len(args), "--json")
    return json.loads(onebit(*args, **options).stdout)
