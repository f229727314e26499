"""What the last release offered, what each release stored, and the means to hold later commits to that.

`python -m tests.support.release CHECKOUT` runs that checkout's code, writes the interface in tests/released/
anew, and adds a folder for its version. Do that only for a new release: the point of those files is that they
do not follow the code.
"""

import json
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "released"
VERSIONS = sorted(each.parent.name for each in FOLDER.glob("*/home"))


def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text())
