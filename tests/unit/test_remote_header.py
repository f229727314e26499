"""Headers that are read by ranges."""

from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from onebit.models.gguf import ModelFileError, read_header
from onebit.models.remote_header import read_remote_header
from tests.support import headers

TOKENS = [f"token number {at:020}" for at in range(20_000)]


def model(path, tokens=TOKENS, name="m"):
    return headers.model(path, gib=1, general={"general.name": name, "tokenizer.ggml.tokens": tokens})


def by_ranges(path, seen):
    """The header, and how many bytes were read for it."""
    lengths = []

    def read_range(start, length):
        with path.open("rb") as file:
            file.seek(start)
            lengths.append(len(data := file.read(length)))
        return data, path.stat().st_size

    return read_remote_header(Path("m.gguf"), read_range, seen), sum(lengths)


def test_a_vocabulary_is_read_once_unless_it_differs(tmp_path):
    seen = {}
    first, other = model(tmp_path / "a.gguf"), model(tmp_path / "b.gguf", name="a longer name")
    changed = model(tmp_path / "c.gguf", [*TOKENS[:9000], "renamed", *TOKENS[9001:]])
    found = [by_ranges(path, seen) for path in (first, other, changed)]
    assert [header for header, _ in found] == [read_header(path) for path in (first, other, changed)]
    assert found[1][1] < 300_000 < 800_000 < found[0][1] < 2_000_000


def test_a_file_that_ends_inside_its_header_is_refused(tmp_path):
    cut = tmp_path / "cut.gguf"
    with model(tmp_path / "m.gguf").open("rb") as file:
        cut.write_bytes(file.read(400_000))
    with pytest.raises(ModelFileError, match="truncated"):
        by_ranges(cut, {})


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(4, 700), st.binary(min_size=1, max_size=4)), max_size=2))
def test_a_damaged_header_reads_the_same_by_ranges(tmp_path, damage):
    path = headers.model(tmp_path / "m.gguf", gib=0.0003, layers=2, general=headers.vocabulary(8))
    with path.open("r+b") as file:
        for at, data in damage:
            file.seek(at)
            file.write(data)

    def outcome(read):
        try:
            return repr(read())
        except ModelFileError:
            return "refused"

    assert outcome(lambda: by_ranges(path, {})[0]) == outcome(lambda: read_header(path))
