"""Records tests/released/ from the checkout of a release."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from scripts import testbed
from tests.support.release import FOLDER, home, tour

_SEAL = re.compile(r"# Written by onebit, format \d+, seal \w+\.\n")


def python(*words, text=""):
    return subprocess.run(
        [sys.executable, "-P", *words], input=text, stdout=subprocess.PIPE, text=True, check=True, timeout=60
    ).stdout


def save(name, document):
    (FOLDER / f"{name}.json").write_text(json.dumps(document, indent=1, ensure_ascii=False) + "\n")


@contextmanager
def new_home():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_RUNTIME_DIR", folder)
        with tour.new_machine(Path(folder), monkeypatch) as user:
            yield user


def record_tour(engine):
    parts = {}
    for part in (*tour.PARTS, "find_a_winner"):
        with new_home() as user:
            visit = tour.Tour(user, engine)
            getattr(visit, part)()
            parts[part] = visit.steps
    save("tour", parts)


def record_home(engine, checkout):
    version = python("-c", "import onebit; print(onebit.__version__)").rpartition(".")[0]
    with new_home() as user:
        readings = home.write(user, engine)
        places = {
            sys.executable: home.PYTHON,
            str(engine.parent): f"{home.HOME}/llama.cpp/bin",
            str(checkout): f"{home.HOME}/onebit",
            str(user): home.HOME,
            str(user.parent): home.HOME,
        }

        def anonymous(text):
            for here, there in places.items():
                text = text.replace(here, there)
            if not _SEAL.match(text):
                return text
            reseal = "import sys, onebit.manage.service.owned as owned; print(owned.sealed(sys.stdin.read()), end='')"
            return python("-c", reseal, text=_SEAL.sub("", text))

        shutil.rmtree(FOLDER / version / "home", ignore_errors=True)
        for path in home.stored_files(user):
            target = FOLDER / version / "home" / path.relative_to(user)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(anonymous(path.read_text()))
        save(f"{version}/readings", json.loads(anonymous(json.dumps(readings))))


def main(checkout):
    engine = testbed.pinned_engine()
    os.environ["PYTHONPATH"] = str(checkout)
    if not Path(python("-c", "import onebit; print(onebit.__file__)")).is_relative_to(checkout):
        sys.exit(f"{checkout} is not a checkout of onebit.")
    FOLDER.mkdir(exist_ok=True)
    for name, found in json.loads(python(Path(__file__).with_name("commands.py"))).items():
        save(name, found)
    record_home(engine, checkout)
    record_tour(engine)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Usage: python -m tests.support.release CHECKOUT")
    main(Path(sys.argv[1]).resolve())
