"""Reading what llama-server prints about itself: its help text and its list of devices."""

import errno
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onebit.builds import probe
from onebit.engines.llama.planning.flag_table import FlagSpec, parse_help
from onebit.errors import NotNowError

HELP_COLUMN = 40
ARITY = {"": 0, "N": 1, "FNAME": 1, "<dev1,dev2,..>": 1, "[on|off|auto]": 1, "START END": 2}
PROSE = st.lists(st.sampled_from(["the", "(default: -1)", "--other,", "-x", "N", "é"]), min_size=1).map(
    " ".join
)
ENTRY = st.tuples(st.booleans(), st.booleans(), st.booleans(), st.sampled_from(list(ARITY)), PROSE, PROSE)


def printed(spec, placeholder, lines):
    """The description stands in a column, and starts on the next line where the names reach into it."""
    first, *others = spec.spellings
    head = f"{first + ', ':7}{', '.join(others)}" if others else first
    head = f"{head} {placeholder}".rstrip()
    indent = "\n" + " " * HELP_COLUMN
    start = head + indent if len(head) > HELP_COLUMN - 3 else head.ljust(HELP_COLUMN)
    return start + indent.join([*lines, *([f"(env: {spec.variable})"] if spec.variable else [])])


@settings(max_examples=40)
@given(st.dictionaries(st.text("abc", min_size=1, max_size=24), ENTRY, max_size=6))
def test_every_flag_of_a_help_text_is_read_back(entries):
    specs = [FlagSpec(("--model",), arity=1), FlagSpec(("--ctx-size",), arity=1)]
    parts = ["----- common params -----\n", *(printed(spec, "N", ["text"]) for spec in specs)]
    for word, (short, negative, variable, placeholder, *lines) in entries.items():
        spec = FlagSpec(
            (f"-{word[:3]}", f"--{word}") if short else (f"--{word}",),
            (f"--no-{word}",) if negative else (),
            ARITY[placeholder],
            f"LLAMA_ARG_{word.upper()}" if variable else None,
        )
        specs.append(spec)
        parts.append(printed(spec, placeholder, lines))
    assert parse_help("\n".join(parts)).specs == tuple(specs)


@given(st.text("-, \nanoN{}(:", max_size=80))
def test_any_other_text_is_not_taken_for_the_help_and_hides_none_of_it(noise):
    assert parse_help(noise) is None
    assert parse_help(f"{noise}\n--model FNAME\n--ctx-size N").find("--ctx-size").arity == 1


DEVICE = st.tuples(
    st.sampled_from(["Vulkan0", "ROCm11", "HRX0", "RPC0[10.8.0.2:50052]"]),
    st.lists(st.sampled_from(["AMD", "(RADV GFX1201)", "a: b", "(8 MiB, 1 MiB free)", "é"]), min_size=1).map(
        " ".join
    ),
    st.integers(0, 1 << 20),
    st.integers(0, 1 << 20),
)


@given(st.lists(DEVICE, max_size=4), st.lists(DEVICE, max_size=2), st.text(max_size=40))
def test_the_devices_are_those_under_the_heading_whatever_is_logged_before(devices, logged, noise):
    def lines(listed):
        return "".join("  {}: {} ({} MiB, {} MiB free)\n".format(*each) for each in listed)

    text = f"{noise}\n{lines(logged)}Available devices:\n{lines(devices) or '  (none)'}"
    with patch.object(probe, "ask", return_value=text):
        found = probe.list_devices(None, {})
    assert [(each.id, each.description, each.total >> 20, each.free >> 20) for each in found] == devices


def test_a_program_that_onebit_lacks_the_means_to_start_is_not_called_broken():
    with (
        patch("subprocess.Popen", side_effect=OSError(errno.EAGAIN, "Try again")),
        pytest.raises(NotNowError),
    ):
        probe.list_devices("llama-server")
