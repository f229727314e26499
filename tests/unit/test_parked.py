"""Parked conversations: their limits, and files that are only ever replaced by whole ones."""

import asyncio
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from onebit.config.schema import Settings
from onebit.config.values import MIB
from onebit.engines.llama.slots import LlamaSlots
from onebit.engines.running import NOT_ASKED
from onebit.engines.slots import Copied, CopyError
from onebit.plan.values import Parking
from onebit.runtime.launch import cache_key
from onebit.scheduler.copier import SlotCopier
from onebit.scheduler.fingerprint import Conversation, fingerprint
from onebit.scheduler.parked import ParkedCaches
from onebit.scheduler.state import Cached, Costs, Slot, State
from tests.support.simulated_fleet import model

KEY = "a" * 24


def talk(name, turns=1):
    return Cached(
        fingerprint(Conversation(["rules"], [f"{name}{at}" for at in range(turns)], "messages")), 500
    )


def parked_in(folder=None, memory=0, disk=0, warnings=None):
    plan = SimpleNamespace(
        kept_cache_dir=folder, parking=Parking(True, memory * MIB), settings=Settings(keep_cache_limit=disk)
    )
    return ParkedCaches(KEY, plan, (warnings if warnings is not None else []).append)


def put(parked, cached, size=MIB, fails=False):
    async def save(target):
        target.write_bytes(b"x" * (size // 2 if fails else size))
        if fails:
            raise CopyError("No space left on device")
        return Copied(cached.tokens, size, 0.1)

    return asyncio.run(
        parked.put(replace(cached, used_at=time.monotonic()), MIB // 2, save, (), memory_too=True)
    )


def names(parked):
    return sorted((each.content.name, each.content.turns) for each in parked.files)


def listed(*talks):
    return sorted((each.content.name, each.content.turns) for each in talks)


@pytest.mark.parametrize("place", ["memory", "disk"])
def test_the_longest_unused_gives_way_and_a_later_turn_replaces_an_earlier(tmp_path, place):
    parked = parked_in(tmp_path, disk=2) if place == "disk" else parked_in(memory=2)
    for cached in (talk("a"), talk("b"), talk("c")):
        put(parked, cached)
    assert names(parked) == listed(talk("b"), talk("c"))
    assert list(parked.evicted) == [talk("a").content.marks[-1]]
    put(parked, talk("b", 3))
    assert names(parked) == listed(talk("b", 3), talk("c"))
    assert put(parked, talk("huge"), size=3 * MIB) is None
    assert sum(each.size for each in parked.files.values()) <= 2 * MIB
    asyncio.run(parked.free_memory("gone"))


def test_a_file_that_a_request_was_promised_is_not_dropped():
    parked = parked_in(memory=1)
    pending = put(parked, talk("a"))
    parked.files[pending].readers += 1
    assert put(parked, talk("b")) is None
    assert list(parked.files) == [pending]
    asyncio.run(parked.free_memory("gone"))


def test_a_full_disk_leaves_the_good_file_and_names_the_folder(tmp_path):
    warnings = []
    parked = parked_in(tmp_path, disk=8, warnings=warnings)
    put(parked, talk("a"))
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    assert put(parked, talk("a", 3), fails=True) is None
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()} == before
    assert warnings == [f"A conversation was not kept in {tmp_path}: No space left on device."]
    assert names(parked_in(tmp_path, disk=8)) == listed(talk("a"))


@pytest.mark.parametrize("suffix", [".slot", ".json"])
def test_a_cut_file_is_never_offered_to_the_engine(tmp_path, suffix):
    put(parked_in(tmp_path, disk=8), talk("a"))
    (file,) = tmp_path.glob(f"*{suffix}")
    file.write_bytes(file.read_bytes()[:-20])
    assert parked_in(tmp_path, disk=8).files == {}
    assert not list(tmp_path.glob(f"{KEY}-*"))


def test_a_save_that_the_engine_wrongly_calls_whole_is_an_error(tmp_path):
    async def call(path, body, timeout):
        (tmp_path / body["filename"]).write_bytes(b"x" * 10)
        return 200, {"n_saved": 500, "n_written": 20}

    engine = SimpleNamespace(call=call, plan=SimpleNamespace(parking=Parking(True, folder=tmp_path)))
    with pytest.raises(CopyError, match="only 10 of 20 bytes"):
        asyncio.run(LlamaSlots().save(engine, 0, tmp_path / "target"))


def test_files_of_earlier_releases_are_dropped_whatever_their_key_and_a_clients_own_stay(tmp_path):
    put(parked_in(tmp_path, disk=8), talk("a"))
    (record,) = tmp_path.glob("*.json")
    record.write_text(record.read_text().replace('"seal"', '"adapters"'))
    for name in (f"{'b' * 24}-0.slot", "mine.slot"):
        (tmp_path / name).write_text("state")
    assert parked_in(tmp_path, disk=8).files == {}
    assert [path.name for path in tmp_path.glob("*.*")] == ["mine.slot"]


@pytest.mark.parametrize(
    ("args", "is_same"),
    [
        ("-t 3 -b 64 --temp 0.5 --device Vulkan1", True),
        ("-c 8192", False),
        ("-ctk q8_0", False),
        ("--rope-scale 2", False),
        ("--a-forks-own-flag", False),
    ],
)
def test_the_key_changes_with_every_flag_that_is_not_known_to_be_harmless(args, is_same):
    assert (cache_key(model("m")) == cache_key(model("m", 1, *args.split()))) == is_same


def test_the_key_changes_with_the_environment_and_with_every_file_that_is_named(tmp_path, monkeypatch):
    adapter = tmp_path / "adapter.bin"
    plan, keys = model("m", 1, "--lora-scaled", f"other:1,{adapter}:0.5"), []
    for content in ("trained", "trained again"):
        adapter.write_text(content)
        keys.append(cache_key(plan))
    keys.append(cache_key(replace(plan, env={"ANYTHING": "1"})))
    monkeypatch.setenv("LLAMA_ATTN_ROT_DISABLE", "1")
    assert len({*keys, cache_key(plan)}) == 4


@pytest.mark.parametrize("trouble", ["no descriptor", "pushed out by another model"])
def test_a_restore_that_the_engine_never_tried_costs_no_file_and_no_pause(tmp_path, trouble):
    async def call(path, body, timeout):
        return NOT_ASKED, "Too many open files"

    parked = parked_in(tmp_path, disk=8)
    cached = put(parked, talk("a"))
    plan = SimpleNamespace(name="m", argv=(), parking=Parking(True, folder=tmp_path))
    engine = SimpleNamespace(call=call, plan=plan, scale_changes=0, ended=SimpleNamespace(done=lambda: False))
    copier = SlotCopier(LlamaSlots(), engine, State([], None, Costs(plan.parking)), parked, Mock())
    if trouble != "no descriptor":
        parked.files[cached].path.unlink()
    for _ in range(8):
        assert not asyncio.run(copier.restore(Slot(0), cached))
    assert copier.works and (cached in parked.files) == (trouble == "no descriptor")


def test_what_will_not_return_goes_first():
    parked = parked_in(memory=4)
    returning = [talk(name, turns=3) for name in "abc"]
    for each in (*returning, *(talk(f"one-off {number}") for number in range(5))):
        put(parked, each)
    assert names(parked) == listed(*returning, talk("one-off 4"))
