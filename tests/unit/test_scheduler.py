"""The scheduler's decisions, on given states."""

from hypothesis import given
from hypothesis import strategies as st

from onebit.scheduler.fingerprint import Fingerprint, fingerprint, read_conversation
from onebit.scheduler.order import PATIENCE_SECONDS, next_to_start
from onebit.scheduler.reservation import output_allowed
from onebit.scheduler.slot_choice import choose, reading_seconds, worth_saving_prefix
from onebit.scheduler.state import Cached, Costs, Eviction, Slot, SlotRequest, State
from tests.support.talks import GB, HYBRID, PLAIN, content_of, talk


def next_of(state, waiting, being_counted, now):
    state.now = now
    return next_to_start(state, waiting, dict.fromkeys(being_counted, SlotRequest(0).parties[1]))


def cached(content, used=0):
    return Cached(content, content.size // 4, used, float(used))


def state_of(*contents, sizes=PLAIN, prefill=500, pool=None, parked=(), room=100 * GB):
    costs = Costs(sizes)
    costs.prefill.saw(prefill, 1)
    slots = [Slot(at, cached(each, at)) if each else Slot(at) for at, each in enumerate(contents)]
    return State(slots, pool, costs, [cached(each) for each in parked], most_parked_bytes=room)


def test_a_conversation_returns_to_its_slot_with_nothing_copied():
    state = state_of(talk("a"), talk("b"), None, parked=[talk("a").prefix()])
    choice = choose(state, SlotRequest(5, content=talk("b", 3)))
    assert (choice.slot.id, choice.source, choice.park, choice.share_prefix) == (1, None, (), False)


def test_a_stranger_takes_an_empty_slot_and_a_copy_of_the_shared_start():
    for sizes in (PLAIN, HYBRID):
        state = state_of(talk("a"), None, sizes=sizes, parked=[talk("a").prefix()])
        choice = choose(state, SlotRequest(5, content=talk("b")))
        assert (choice.slot.id, choice.source, choice.park) == (1, state.parked[0], ())


def test_a_stranger_overwrites_nobody_while_a_slot_is_empty_even_if_nothing_can_be_copied():
    greeting = content_of({"messages": [{"role": "user", "content": "Hi"}]})
    for other in (None, greeting):
        assert choose(state_of(talk("a", 3), other, room=0), SlotRequest(5, content=talk("b"))).slot.id == 1


def test_agents_stop_overwriting_each_other_beside_slots_of_finished_conversations():
    finished = talk("x", 9, system="other")
    state = state_of(finished, talk("b"), prefill=20_000)
    state.slots[1].cached = cached(talk("b"), used=3)
    assert choose(state, SlotRequest(4, content=talk("c"))).slot.id == 1
    state.evicted = {talk("a").marks[-1]: Eviction("evicted", used=2)}
    assert choose(state, SlotRequest(4, content=talk("a", 3))).slot.id == 0


def test_with_no_slot_empty_a_conversation_is_parked_and_comes_back():
    state = state_of(talk("a", 3), parked=[talk("b", 3)])
    choice = choose(state, SlotRequest(5, content=talk("b", 5)))
    assert (choice.park, choice.source) == ((state.slots[0],), state.parked[0])


def test_nothing_is_copied_where_computing_is_faster():
    state = state_of(talk("a", 3), prefill=20_000, parked=[talk("b", 3, system="other")])
    choice = choose(state, SlotRequest(5, content=talk("b", 5, system="other")))
    assert (choice.park, choice.source, choice.share_prefix) == ((), None, False)


def test_a_start_that_is_dear_to_save_is_saved_only_for_a_second_conversation():
    start = cached(talk("a").prefix())
    assert worth_saving_prefix(state_of(None), start, wanted_by_others=False)
    fast = state_of(None, prefill=7000)
    assert [worth_saving_prefix(fast, start, wanted) for wanted in (False, True)] == [False, True]


def test_a_model_that_cannot_rewind_gets_no_use_of_a_strangers_slot():
    stranger = cached(talk("a", 5))
    assert stranger.reusable(talk("b"), PLAIN) >= 12000
    assert stranger.reusable(talk("b"), HYBRID) == 0


def test_agents_that_arrive_together_wait_for_the_start_that_one_of_them_computes():
    state = state_of(None, None, None)
    state.slots[0].request = SlotRequest(1, content=talk("a"))
    state.pending_caches.append(cached(talk("a").prefix()))
    sibling, unrelated = SlotRequest(2, content=talk("b")), SlotRequest(3, content=talk("c", system="other"))
    assert next_of(state, [sibling], (), now=1) is None
    assert next_of(state, [sibling, unrelated], (), now=1)[0] is unrelated


def test_a_full_pool_parks_and_empties_an_idle_slot_before_the_engine_drops_it():
    state = state_of(talk("a", 3), None, pool=32768)
    choice = choose(state, SlotRequest(5, content=talk("b", system="other"), tokens=21000))
    assert (choice.slot.id, choice.clear, choice.park) == (1, (state.slots[0],), (state.slots[0],))


def test_a_file_that_the_pool_has_no_room_for_is_left_parked():
    state = state_of(None, None, pool=32768, parked=[talk("a", 9)])
    request = SlotRequest(5, content=talk("b"), tokens=14000)
    assert choose(state, request).source
    state.slots[0].request = SlotRequest(1, tokens=16384)
    assert choose(state, request).source is None


def test_what_is_in_a_slot_goes_first_until_another_has_waited_too_long():
    state = state_of(talk("a"))
    waiting = [SlotRequest(1, 0, talk("b")), SlotRequest(2, 1, talk("a", 3))]
    assert next_of(state, waiting, (), now=2)[0].number == 2
    assert next_of(state, waiting, (), now=PATIENCE_SECONDS + 0.5)[0].number == 1


def test_a_small_request_uses_a_free_slot_past_a_long_one_that_waits_for_room():
    state = state_of(None, None, None, None, pool=32768)
    long = 13000 + output_allowed(13000, 8192, 32768)
    state.slots[0].request = SlotRequest(1, tokens=long)
    waiting = [SlotRequest(2, tokens=long), SlotRequest(3, arrived_at=500, tokens=8192)]
    assert next_of(state, waiting, (), now=500)[0].number == 3
    # A second small one beside it would leave the long one no room, and so must wait.
    state.slots[0].request, state.slots[1].request = SlotRequest(1, tokens=14000), waiting[1]
    assert next_of(state, [waiting[0], SlotRequest(4, arrived_at=500, tokens=8192)], (), now=500) is None


def test_a_slot_is_left_for_an_earlier_request_that_is_still_being_counted():
    assert next_of(state_of(None), [SlotRequest(2)], [1], now=0) is None
    assert next_of(state_of(None, None), [SlotRequest(2)], [1, 3], now=0)


def hello():
    return content_of({"messages": [{"role": "user", "content": "Hi"}]})


def running(state, slot, seconds_left=0):
    state.slots[slot].request, state.slots[slot].reads_until = SlotRequest(slot), state.now + seconds_left


def test_a_newcomer_takes_a_slot_beside_the_busy_ones_unless_its_cache_is_elsewhere():
    state = state_of(None, None, None, None)
    running(state, 3)
    assert choose(state, SlotRequest(5, content=hello())).slot.id == 2
    state.slots[0].cached = cached(talk("a"))
    assert choose(state, SlotRequest(5, content=talk("a", 3))).slot.id == 0


def test_without_the_patches_a_long_prompt_goes_high_and_displaces_nobody_while_a_slot_is_empty():
    state, long = state_of(None, None, None, talk("a", 3, system="other")), SlotRequest(5, content=talk("b"))
    assert choose(state, long).slot.id == 0
    state.long_prompt_seconds = 1
    assert choose(state, long).slot.id == 2
    assert choose(state, SlotRequest(5, content=hello())).slot.id == 0

    full = state_of(*(talk(name, 3, system=name) for name in "wxyz"))
    full.long_prompt_seconds = 1
    assert choose(full, SlotRequest(60, content=talk("b", 40))).slot.id == 3


def test_without_the_patches_a_conversation_leaves_its_slot_rather_than_wait_longer_behind_a_prompt():
    for seconds_left, slot in ((5, 2), (120, 0)):
        state = state_of(None, None, talk("a"))
        state.long_prompt_seconds = 1
        running(state, 1, seconds_left)
        assert choose(state, SlotRequest(5, content=talk("a", 3))).slot.id == slot


def test_a_prompt_that_may_not_reuse_its_slot_is_expected_to_take_its_whole_time():
    state = state_of(talk("a"))
    again = [SlotRequest(5, content=talk("a"), copyable=copyable) for copyable in (True, False)]
    assert [round(reading_seconds(state, each, choose(state, each))) for each in again] == [0, 26]


def test_a_start_is_not_computed_apart_while_the_last_few_went_unused():
    state, request = state_of(None, None), SlotRequest(5, content=talk("b"))
    state.unused_prefixes = 3
    assert not choose(state, request).share_prefix
    state.slots[1].request = SlotRequest(4, content=talk("a"))
    assert choose(state, request).share_prefix


texts = st.text("ab", max_size=3).map(lambda text: text * 400)
messages = st.lists(st.builds(lambda text: {"role": "user", "content": text}, texts), min_size=1, max_size=5)


@given(messages, messages)
def test_fingerprints_agree_exactly_as_far_as_their_messages_do(first, second):
    one, other = (content_of({"messages": each}) for each in (first, second))
    same = next((at for at, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1]), None)
    same = min(len(first), len(second)) if same is None else same
    assert one.turns_in(one.shared_marks(other)) == same
    assert one.extends(other) == (same == len(second))
    assert Fingerprint.from_json(one.to_json()) == one


def test_a_moving_cache_hint_does_not_change_a_conversation():
    def turn(text, hinted):
        block = {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}
        return {"role": "user", "content": [block] if hinted else text}

    earlier = content_of({"system": "s", "messages": [turn("a", True)]})
    later = content_of({"system": "s", "messages": [turn("a", False), turn("b", True)]})
    assert later.extends(earlier)


def test_a_raw_prompt_that_grows_is_known_and_a_huge_one_has_few_marks():
    short, long = (content_of({"prompt": "word " * count}, None) for count in (1000, 2_000_000))
    assert content_of({"prompt": ["word " * 1000]}, None) == short
    assert long.extends(short) and len(long.marks) < 200


json_values = st.recursive(
    st.none() | st.booleans() | st.integers(0, 9) | st.sampled_from(["", "system", "text"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["role", "content", "type", "text", "cache_control"]), inner, max_size=3
        )
    ),
    max_leaves=8,
)


@given(
    st.sampled_from(["messages", "input", None]),
    st.dictionaries(st.sampled_from(["messages", "input", "prompt", "system", "tools"]), json_values),
)
def test_any_json_is_read_or_left_to_the_engine(key, document):
    if conversation := read_conversation(document, key):
        content = fingerprint(conversation)
        assert content.turns == len(conversation.turns)
        assert choose(state_of(talk("a")), SlotRequest(1, content=content))
