"""Install a conda-forge package into a folder, with no conda on the machine.

python -m scripts.conda_package FOLDER SPEC...
"""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def install(prefix: Path, specs: list[str]) -> None:
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(Path(sys.argv[1]).absolute(), sys.argv[2:]))
    # py-rattler's threads can crash an interpreter that is shutting down, after all the work is done.
    os._exit(0)
