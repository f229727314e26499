"""What a unit cannot say, and telling whose a file is."""

import re
import sys
from dataclasses import replace

import pytest

from onebit.errors import UsageError
from onebit.manage.service import owned, unit_files

UNIT = unit_files.Unit("onebit-t", "A test", [sys.executable, "serve"], {}, "127.0.0.1", 8000, 30)


@pytest.mark.parametrize(
    "change", [{"port": 0}, {"host": "example.invalid"}, {"environment": {"ONEBIT_HOME": "/\udcff"}}]
)
def test_what_a_unit_cannot_say_is_refused(change):
    with pytest.raises(UsageError):
        unit_files.render(replace(UNIT, socket=True, **change))


def test_the_seal_tells_whose_a_file_is(tmp_path):
    path, text = tmp_path / "a", owned.sealed("[Unit]\n")
    assert owned.state(path) == "absent"
    cases = {
        text: "ours",
        text + "#\n": "edited",
        "#\n" + text: "edited",
        "[Unit]\n": "foreign",
        "": "foreign",
    }
    for content, expected in cases.items():
        path.write_text(content)
        assert owned.state(path) == expected
    path.write_text(text.replace("format 1", "format 2"))
    with pytest.raises(UsageError, match="format 2"):
        owned.state(path)


def test_different_names_get_different_files():
    names = ["é", "è", "a b", "a+b", "a_b", "x" * 90, "x" * 91]
    slugs = {owned.slug(name) for name in names}
    assert len(slugs) == len(names)
    assert all(re.fullmatch(r"[a-z0-9_.-]{1,90}", each) for each in slugs)
