"""Which of a repository's files a reference means, and which quant is the one to take."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onebit.errors import UsageError
from onebit.manage.quants import Quant, recommend
from onebit.models import names


def choose(tag, *files):
    return names.choose(names.HubReference("o/r", tag), [f"{each}.gguf" for each in files])[:-5]


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("Q4_K_XL", ["M-UD-Q4_K_XL", "M-Q4_K_M"]),
        ("q4_k_m", ["M-Q4_K_M", "M-UD-Q4_K_M"]),
        (None, ["M-UD-Q4_K_M", "M-Q8_0"]),
        (None, ["M-Q8_0", "dspark-M-Q4_K_M"]),
        ("Q8_0", ["M-Q8_0", "M-dspark-Q8_0", "M-DFlash-Q8_0", "M-mtp-Q8_0", "mmproj-Q8_0"]),
        (None, ["M-MTP-Q4_K_M", "M-Q8_0"]),
        ("F16", ["M-F16", "M-BF16"]),
        (None, ["m-q4_k_m", "m-q4_k_m-00001-of-00002", "m-q4_k_m-00002-of-00002"]),
        ("balanced", ["M-APEX-Balanced", "M-APEX-Mini"]),
        (None, ["M-DFlash-Q8_0", "mmproj-Q4_K_M"]),
    ],
)
def test_the_first_file_is_chosen_as_the_engines_downloader_would(tag, files):
    assert choose(tag, *files) == files[0]


def test_part_of_a_quant_is_no_match():
    with pytest.raises(UsageError, match="has no Q4_K"):
        choose("Q4_K", "M-Q4_K_M", "M-UD-Q4_K_XL")


_PARTS = ["a", "b", "UD", "Q4_K_M", "Q8_0", "F16", "mtp", "mmproj", "DFlash"]


@given(st.lists(st.lists(st.sampled_from(_PARTS), min_size=1, max_size=3).map("-".join), unique=True))
def test_every_files_library_name_leads_back_to_it(stems):
    files = [f"{each}.gguf" for each in stems]
    for name in files:
        assert names.choose(names.hub_reference(names.library_name("o/r", name, files)), files) == name


def test_each_model_of_a_repository_gets_its_own_projector():
    models = ["a-2B-Q8_0.gguf", "a-7B-Q8_0.gguf", "text-Q8_0.gguf"]
    projectors = ["mmproj-a-2B-f16.gguf", "a-7B.mmproj-Q8_0.gguf"]
    found = [names.projector_for(name, models + projectors) for name in [*models, projectors[0]]]
    assert found == [*projectors, None, None]


def test_the_draft_is_chosen_by_model_then_kind_then_precision():
    files = ["a-Q5_K_M.gguf", "b-Q8_0.gguf", "c-Q8_0.gguf", "dflash-a-Q5_K_M.gguf", "eagle3-b-F16.gguf"]
    files += ["MTP/mtp-a-BF16.gguf", "MTP/mtp-a-Q4_0.gguf"]
    assert [names.draft_for(name, files) for name in files[:3]] == [files[6], files[4], None]


@pytest.mark.parametrize(
    ("expected", "quants"),
    [
        ("Q8_0", {"Q4_K_M": (0, 64), "Q8_0": (0, 64), "BF16": (0, 64)}),
        ("Q4_K_M", {"Q3_K_M": (0, 64), "Q4_K_M": (0, 40), "Q6_K": (0, 8), "Q8_0": None}),
        ("Q3_K_M", {"Q2_K": (0, 64), "Q3_K_M": (0, 32), "Q4_K_M": (0, 4)}),
        ("Q4_K_M", {"Q2_K": (0, 64), "Q4_0": (0.1, 64), "Q4_K_M": (0.2, 64), "Q8_0": (0.5, 64)}),
        ("Q5_K_M", {"Q5_K_M": (1, 64), "Q8_0": (1, 64)}),
        ("IQ2_M", {"IQ1_S": (0, 64), "IQ2_M": (0, 64), "Q3_K_M": None}),
        (None, {"Q8_0": None}),
    ],
)
def test_the_quant_to_take(expected, quants):
    """Each quant, smallest first, has its share in RAM and its context in K; None does not fit."""
    rows = [
        Quant(
            f"o/r:{name}", f"m-{name}.gguf", size, bool(fit), None, *((fit[0], fit[1] << 10) if fit else ())
        )
        for size, (name, fit) in enumerate(quants.items(), 1)
    ]
    best = recommend(rows)
    assert (best and best.label) == expected
