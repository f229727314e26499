"""Which engines count as old, what replaces them, and reading units and entries back."""

from dataclasses import replace
from pathlib import Path

import pytest

from onebit.builds import store
from onebit.builds.moved_pins import is_old
from onebit.builds.pins import get_pin
from onebit.builds.recipe import BuildOptions, recipe_for
from onebit.cli.progress import Display
from onebit.config.files import sha256_file
from onebit.manage.service import launcher, unit_files
from onebit.manage.upgrade.engines import replacements_for
from tests.support.desktop import AWKWARD_WORDS, random_words

PIN = get_pin("upstream")
PATCHES = tuple({"name": each.name, "sha256": sha256_file(each)} for each in PIN.patch_files())
PLAIN = store.EngineRecord("old", Path("/bin/true"), pin="upstream", commit=PIN.repository.commit)
HRX = replace(
    PLAIN,
    pin="hrx",
    commit="acf9c74aa",
    runtime_commit="51b1739aa",
    devices=("hrx", "vulkan", "cpu"),
    gfx="gfx1100",
)
NEXT = get_pin("hrx-next")
HRX_NEXT = replace(HRX, pin="hrx-next", commit=NEXT.repository.commit, runtime_commit=NEXT.runtime.commit)


@pytest.mark.parametrize(
    ("engine", "old"),
    [
        (PLAIN, True),
        (replace(PLAIN, follows_pin=False), False),
        (replace(PLAIN, follows_pin=True, patches=PATCHES), False),
        (replace(PLAIN, follows_pin=True, patches=PATCHES, commit="0" * 40), True),
        (replace(PLAIN, follows_pin=True, patches=(*PATCHES[:-1], PATCHES[-1] | {"sha256": "0"})), True),
        (replace(PLAIN, patches=({"name": "mine.patch", "sha256": "0"},)), False),
        (replace(PLAIN, pin=None), False),
        (HRX, True),
        (replace(HRX, follows_pin=False), False),
        (replace(HRX, runtime_commit="1234567"), False),
        (replace(HRX, devices=("vulkan", "cpu"), runtime_commit=None), False),
        (HRX_NEXT, False),
        (replace(HRX_NEXT, follows_pin=True, runtime_commit="1234567"), True),
    ],
)
def test_an_engine_is_old_if_it_follows_a_pin_that_has_moved(engine, old):
    assert is_old(engine) == old


@pytest.mark.parametrize(
    ("options", "follows"),
    [
        (BuildOptions("cpu", cmake=("A=1",), name="mine"), True),
        (BuildOptions("hrx", pin="hrx-next"), True),
        (BuildOptions("hrx", pin="hrx"), False),
        (BuildOptions("hrx", runtime_commit="1234567"), False),
        (BuildOptions("cpu", no_patches=True), False),
        (BuildOptions("cpu", patches=(Path(__file__),)), False),
        (BuildOptions("cpu", git=PIN.repository.url, commit=PIN.repository.commit), False),
    ],
)
def test_a_build_follows_the_pin_unless_its_source_was_chosen(sysroot, options, follows):
    assert recipe_for(options, print).follows_pin == follows


def test_the_hrx_pin_is_replaced_by_one_engine_for_hrx_and_one_for_vulkan(sysroot):
    store.save_engine(HRX)
    found = [
        (each.recipe.pin.name, each.recipe.gfx, each.devices)
        for each in replacements_for(HRX, Display(False))
    ]
    assert found == [("hrx-next", "gfx1100", ["hrx", "cpu"]), ("upstream", None, ["vulkan"])]


@pytest.mark.parametrize(
    ("host", "socket"), [("", False), ("0.0.0.0", True), ("fe80::1:2%eth0", True), ("::1", True)]
)
@pytest.mark.parametrize("port", [80, 8000])
def test_a_unit_that_is_read_back_renders_the_same(host, socket, port):
    for word in [*AWKWARD_WORDS, *random_words(40)]:
        account = unit_files.Account(
            "llm", len(word) == 3, ("render", "video"), "/etc/5% key", (f"/usr/{word}",)
        )
        command = [f"/{word.replace('=', '')}/python", "serve", word]
        unit = unit_files.Unit("u", word, command, {"A": word}, host, port, 7, (), socket, account)
        files = unit_files.render(unit)
        read = unit_files.parse("u", "".join(files.values()))
        assert (read.command, unit_files.render(read)) == (command, files)


def test_an_entry_that_is_read_back_is_the_same():
    for word in filter(None, [*AWKWARD_WORDS, *random_words(60), "-x", "open"]):
        for variables in ({}, {"A": word, "B": "1"}):
            command = [f"/{word.replace('=', '')}/python", "-P", "-m", "onebit", "launcher"]
            entry = launcher.DesktopEntry("5% \\n", "é", f"/{word}", command, word, variables)
            assert launcher.parse(launcher.render(entry)) == entry
