"""What the last release offered and stored, and the means to hold later commits to it.

`python -m tests.support.release CHECKOUT` runs that checkout's code and writes tests/released/ anew.
Do that only for a new release: the point of those files is that they do not follow the code.
"""

import json
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "released"


def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text())
