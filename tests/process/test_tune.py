"""`onebit tune`: its decisions on given speeds, and one search on a stand-in."""

import pytest
import yaml

from onebit.bench.agents import AgentOptions
from onebit.bench.contention import LoadWatch
from onebit.bench.tune.rig import Sample
from onebit.bench.tune.search import TuneOptions, search_and_prove
from onebit.bench.tune.space import merged, starting_point
from onebit.builds import store
from onebit.config import profiles
from onebit.config.layers import Layer, derived
from onebit.engines.registry import make_plan
from onebit.errors import EngineError, UsageError
from onebit.verify.results import Check
from onebit.verify.timing import Lane
from tests.support import faulty, headers, machines
from tests.support.planning import call, plan, refusal, value
from tests.support.release import recorded
from tests.support.release.shapes import lost_keys, shape
from tests.support.standin import standin

LOOPS = Sample(500, 1, looping=True)


class GivenSpeeds:
    """A rig on which each start takes 10 s and makes 100 tok/s, but for a command with some given words.

    Their outcome is a speed, a sample, an error, or a list of speeds for one start after another.
    """

    def __init__(self, outcomes, leaks_with=None, able=True):
        self.outcomes, self.leaks_with, self.model_is_able = outcomes, leaks_with, able
        self.watch, self.elapsed, self.starts = LoadWatch(foreign_cores=0.0), 0, []

    def measure(self, stack, work, seed, repeats, *_):
        command = " ".join(make_plan(stack).argv) + " "
        self.elapsed += 10
        outcome = next((found for words, found in self.outcomes.items() if f" {words} " in command), 100)
        if isinstance(outcome, Exception):
            raise outcome
        speed = outcome.pop(0) if isinstance(outcome, list) else outcome
        self.starts.append((speed, seed, work))
        return [speed if isinstance(speed, Sample) else Sample(speed, 1)] * repeats

    def verify(self, stack, progress, only=None):
        leaks = self.leaks_with in make_plan(stack).argv
        return [Check("fail" if leaks else "pass", "", name="isolation"), Check("skip", "", name="recall")]


@pytest.fixture
def search(tmp_path, tiny):
    fixed = {"model": str(tiny), "llama_server": str(faulty.program(tmp_path / "toy")), "device": "cpu"}

    def run(rig, *knobs, work=Lane(), budget=600, profile=None, **settings):  # noqa: B008
        typed = Layer(derived("typed"), fixed | {"ctx_per_slot": 512} | settings)
        return search_and_prove(
            starting_point(profile, typed, "tuned"), TuneOptions(work, budget, knobs, "tuned"), print, rig
        )

    return run


def tried(outcome):
    return [each["options"] for each in outcome["tried"][1:]]


def test_the_winner_is_saved_and_plans_as_it_was_measured(search, tiny):
    profiles.save("base", {"threads": 1})
    rig = GivenSpeeds({"-np 4": 300})
    outcome = search(rig, "slots", work=Lane(4), profile="base", args=("-np", "1", "--seed", "7"))
    assert (outcome["winner"]["changes"], outcome["winner"]["speedup"]) == ({"parallel": 4}, 3)
    assert plan("--profile", "tuned")["argv"] == outcome["winner"]["argv"]
    saved = yaml.safe_load(profiles.find("tuned").read_text())
    assert (saved["extends"], saved["model"], saved["args"]) == (["base"], str(tiny), ["--seed", "7"])
    assert saved["unverified"] == ["recall (skip): "]
    (released,) = recorded("tour")["find_a_winner"].values()
    assert lost_keys(released["keys"], shape(outcome)) == []


def test_the_rematch_alternates_and_each_pair_has_new_prompts(search):
    search(rig := GivenSpeeds({"-kvu": 150}), "kv", parallel=2)
    speeds, seeds, _ = zip(*rig.starts, strict=True)
    assert speeds[2:] == (100, 150, 150, 100, 100, 150)
    assert seeds[::2] == seeds[1::2] and len(set(seeds)) == 4


@pytest.mark.parametrize("speeds", [[103], [150, 150, 99, 150], [150, 102, 103, 110]])
def test_a_gain_within_the_noise_or_not_in_every_round_is_no_winner(search, speeds):
    outcome = search(GivenSpeeds({"-kvu": list(speeds)}), "kv", parallel=2)
    assert (outcome["improved"], profiles.own()) == (False, {})


def test_a_fast_setup_that_leaks_gives_way_to_the_leader_before_it(search):
    rig = GivenSpeeds({"-kvu": 400, "-np 4": 200}, leaks_with="-kvu")
    outcome = search(rig, "slots", "kv", work=Lane(4), parallel=1)
    assert "does not pass isolation" in outcome["tried"][-1]["detail"]
    assert outcome["winner"]["changes"] == {"parallel": 4}


def test_what_is_refused_fails_or_loops_is_passed_over(search):
    rig = GivenSpeeds(
        {"ngram-simple": LOOPS, "ngram-mod": LOOPS, "-fa on": EngineError("Out of memory.", "")}
    )
    outcome = search(rig, "speculation", "flash-attn", cache_type="q8_0")
    assert [each["result"] for each in outcome["tried"][1:]] == [
        "discarded",
        "discarded",
        "refused",
        "failed",
    ]
    assert not outcome["improved"]


def test_an_unused_mtp_head_is_tried_and_then_its_width(search, tmp_path):
    head = [("blk.7.nextn.eh_proj.weight", (2048, 1024), headers.F16)]
    model = headers.model(tmp_path / "mtp.gguf", "glm4moe", keys={"nextn_predict_layers": 1}, tensors=head)
    outcome = search(GivenSpeeds({"draft-mtp": 160}), "speculation", model=str(model))
    assert tried(outcome) == [
        *(f"--spec {kind}" for kind in ("mtp", "ngram", "ngram-mod", "mtp,ngram-mod")),
        *(f"--spec mtp --draft-max {width}" for width in (1, 4)),
    ]
    assert outcome["winner"]["options"] == "--spec mtp"


def test_ngram_mod_is_tried_beside_a_draft_and_alone(search, tiny):
    outcome = search(GivenSpeeds({"--spec-type ngram-mod": 130}), "speculation", draft=str(tiny))
    assert "--spec ngram-mod" in tried(outcome)
    assert outcome["winner"]["options"] == "--spec ngram-mod --draft none"
    assert plan("--profile", "tuned")["speculation"] == "ngram-mod"


def test_fewer_experts_in_ram_are_tried(search, tmp_path, sysroot):
    machines.r9700_beside_igpu(sysroot)
    engine = standin(
        tmp_path / "vulkan",
        devices=["Vulkan0: AMD Radeon AI PRO R9700 (RADV GFX1201) (32624 MiB, 32558 MiB free)"],
    )
    experts = [(f"blk.{layer}.ffn_up_exps.weight", (1024, 1024, 8), headers.F16) for layer in range(8)]
    model = headers.model(tmp_path / "moe.gguf", "qwen3moe", keys={"expert_count": 8}, tensors=experts)
    setup = {"model": str(model), "llama_server": str(engine), "device": "vulkan", "args": ("-ncmoe", "6")}
    outcome = search(GivenSpeeds({"--n-cpu-moe 4": 120}), "placement", **setup)
    assert outcome["winner"]["changes"]["args"] == ("--n-cpu-moe", "4")
    assert value(plan("--profile", "tuned"), "--n-cpu-moe", "-ncmoe") == "4"


def test_no_speculation_is_added_to_a_model_that_writes_no_sense(search):
    outcome = search(GivenSpeeds({}, able=False), "speculation")
    assert (tried(outcome), "no sense" in outcome["notes"][0]) == ([], True)


def test_the_budget_ends_the_search(search):
    outcome = search(GivenSpeeds({}), budget=70)
    assert len(tried(outcome)) == 2
    assert "The budget ended the search" in outcome["notes"][0]


def test_agents_get_a_slot_each_and_every_setup_is_timed_on_the_same_conversations(search):
    rig = GivenSpeeds({"-np 6": 200})
    outcome = search(rig, "slots", work=AgentOptions(("in-turn",), agents=6), parallel=1, ctx_per_slot=2048)
    assert outcome["winner"]["changes"] == {"parallel": 6}
    assert len({work for _, _, work in rig.starts}) == 1
    assert "for 6 agents in turn" in profiles.find("tuned").read_text()


def test_a_search_on_agents_starts_and_measures_each_setup(tmp_path, tiny):
    toy = faulty.program(tmp_path / "toy", {" -kvu": {"dies": "ErrorOutOfDeviceMemory"}})
    setup = (tiny, "--llama-server", toy, "--device", "cpu", "-np", 2, "--ctx-per-slot", 1024)
    code, outcome = call("tune", *setup, "--workload", "agents", "--turns", 2, "--search", "kv")
    assert (code, [each["result"] for each in outcome["tried"]]) == (0, ["measured", "failed"])
    assert "memory" in outcome["tried"][1]["detail"].lower()


@pytest.mark.parametrize(
    ("name", "said"), [("mine", "--force"), ("../up", "cannot be the name"), ("", "cannot be the name")]
)
def test_the_name_is_checked_before_anything_else(name, said):
    path = profiles.save("mine", {"threads": 3})
    assert said in refusal(2, "--save", name, command="tune")
    assert "threads: 3" in path.read_text()


def test_a_change_replaces_the_same_flag_in_any_spelling():
    values = {
        "args": ("--parallel=2", "--seed", "-1", "--kv-unified", "--flash-attn", "-t", "2"),
        "ctx_size": 512,
    }
    change = {"parallel": 4, "flash_attn": "off", "args": ("--no-kv-unified",)}
    assert merged(values, change) == change | {
        "ctx_size": 512,
        "args": ("--seed", "-1", "-t", "2", "--no-kv-unified"),
    }


def test_retuning_a_profile_makes_no_circle():
    profiles.save("base", {"threads": 1})
    profiles.save("mine", {"extends": ["base"], "ctx_size": 512, "env": {"A": "1"}})
    setup = starting_point("mine", Layer(derived("typed"), {"ctx_per_slot": 256, "env": {"B": "2"}}), "mine")
    assert setup.values == {"extends": ("base",), "ctx_per_slot": 256, "env": {"A": "1", "B": "2"}}
    with pytest.raises(UsageError, match="mine extends base"):
        starting_point("mine", Layer(derived("typed"), {}), "base")


def test_what_a_rule_warns_of_is_not_tried(search, tmp_path):
    store.save_engine(store.EngineRecord("old", tmp_path / "toy/llama-server", pin="hrx", devices=("cpu",)))
    outcome = search(GivenSpeeds({"-ub 1024": 300}), "batch", work=Lane(depth=2048), ctx_per_slot=4096)
    assert not outcome["improved"] and "micro-batch over 512" in str(outcome["tried"])
