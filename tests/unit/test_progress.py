"""How much silence an engine's work explains, on a given clock."""

from types import SimpleNamespace

from onebit.plan.values import Limits
from onebit.runtime.engine import ActiveRequest
from onebit.runtime.progress import BySlots, ByStreams, Round, prefill_allowance, writing_allowance

STALL = 60


class Watched:
    """An engine that reads 200 tokens a second and writes 10, with a context of 1000."""

    def __init__(self, judge=ByStreams, mode="chat"):
        self.engine = SimpleNamespace(
            plan=SimpleNamespace(mode=mode, limits=Limits(1, 1000, 1000, 1000)),
            requests=set(),
            abandoned=set(),
            prefill_speeds=[200],
            token_gaps=[0.1],
            silent_tokens=0,
            unanswered_seconds=0,
        )
        self._judge, self._now = judge(self.engine), 0

    def give(self, prompt=0, silent_tokens=0):
        self.engine.requests, self.engine.silent_tokens = {ActiveRequest(1, prompt)}, silent_tokens

    def survives(self, seconds, saw_output=False, slots=None):
        for _ in range(seconds):
            self._now += 1
            silence = self._judge.silence_after(Round(self._now, saw_output, slots))
            if silence.seconds > STALL + silence.explained:
                return False
        return True


def test_the_field_prefill_is_within_the_allowance():
    assert prefill_allowance(16384, [110]) > 3 * 16384 / 110
    assert prefill_allowance(2048, [5000]) > 2048 / 110


def test_a_tool_call_that_was_held_back_does_not_pass_for_the_speed_of_writing():
    assert writing_allowance(8192, [0.05] * 100 + [300]) < 1200


def test_the_request_after_a_silent_one_that_was_given_up_gets_the_whole_stall_timeout():
    watched = Watched()
    watched.give(silent_tokens=8192)
    assert watched.survives(300)
    watched.give()
    assert watched.survives(STALL) and not watched.survives(2)


def test_the_silence_of_requests_that_were_given_up_adds_up_until_there_is_output():
    watched = Watched()
    for _ in range(3):
        watched.give()
        assert watched.survives(30)
        watched.engine.requests.clear()
        assert watched.survives(1000)
    assert watched.engine.unanswered_seconds == 90
    watched.survives(1, saw_output=True)
    assert watched.engine.unanswered_seconds == 0


def test_a_batch_of_embeddings_gets_time_for_all_its_texts_and_a_chat_for_one_context():
    embeddings, chat = Watched(mode="embedding"), Watched()
    for each in (embeddings, chat):
        each.give(prompt=200_000)
    assert embeddings.survives(1000) and not chat.survives(STALL + 22)


def test_a_prompt_that_takes_minutes_to_tokenize_costs_no_engine():
    huge, usual = Watched(BySlots), Watched(BySlots)
    huge.give(prompt=99 << 20)
    usual.give(prompt=100_000)
    assert huge.survives(300, slots=[]) and not usual.survives(120, slots=[])
