"""`onebit verify`, on the real engine wherever that can show the behaviour."""

import subprocess
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import httpx
import psutil
import pytest

from onebit.config.files import sha256_file
from onebit.config.layers import Stack, from_command_line
from onebit.engines.generation import Generation, Prompt
from onebit.verify.client import connect
from onebit.verify.probes import draft
from onebit.verify.suite import verify_setup
from onebit.verify.target import discover
from tests.support import faulty_models, tiny_models
from tests.support.cli import onebit_json
from tests.support.planning import call
from tests.support.serving import until

pytestmark = pytest.mark.usefixtures("seeded")
TOOL_TEMPLATE = """\
{%- if tools %}<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or '' }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@pytest.fixture
def bare(engine, model):
    """A llama-server without onebit."""
    argv = [engine, "-m", model, "-t", "1", "-c", "512", "--port", "0", "--api-key", "s3cret"]
    with psutil.Popen(argv, stderr=subprocess.DEVNULL) as process:

        def url_once_healthy():
            assert process.poll() is None
            for each in process.net_connections():
                if each.status == psutil.CONN_LISTEN:
                    with connect(f"127.0.0.1:{each.laddr.port}") as http, suppress(httpx.TransportError):
                        return http.get("/health").is_success and str(http.base_url)
            return None

        try:
            yield SimpleNamespace(url=until(url_once_healthy, 240), key=argv[-1])
        finally:
            process.kill()


def verify(*args, code=0):
    status, report = call("verify", *args)
    assert status == code, report.get("error") or [
        check for check in report["checks"] if check["result"] == "fail"
    ]
    return report


def results(report):
    return {check["name"]: check["result"] for check in report["checks"]}


def real(engine, model, slots=2, context=512):
    return [
        model,
        "--llama-server",
        engine,
        "--device",
        "cpu",
        "--threads",
        1,
        "-np",
        slots,
        "--ctx-per-slot",
        context,
    ]


def test_the_real_engine_passes(engine, model, tmp_path):
    (tmp_path / "tools.jinja").write_text(TOOL_TEMPLATE)
    args = ("--ubatch-size", 128, "--", "--chat-template-file", tmp_path / "tools.jinja")
    report = verify(*real(engine, model), *args)
    unproven = {name for name, result in results(report).items() if result != "pass"}
    assert {name.partition("-")[0] for name in unproven} == {"gpu", "draft"}, report
    assert report["passed"]


@pytest.fixture
def with_draft(engine, model, monkeypatch):
    """Runs some draft checks, on fewer samples than a user gets."""
    monkeypatch.setattr(draft, "SAMPLES", 16)
    monkeypatch.setattr(draft, "_GREEDY_TOKENS", 16)

    def run(*names, **settings):
        settings |= {"model": model, "llama_server": engine, "device": "cpu", "threads": 1, "ctx_size": 256}
        layer = from_command_line({key: str(value) for key, value in settings.items()})
        return verify_setup(Stack((layer,)), print, names)

    return run


def test_a_draft_that_is_often_rejected_passes(with_draft, model, tmp_path):
    nearby = faulty_models.perturbed(model, tmp_path / "draft.gguf")
    checks = with_draft("draft-acceptance", "draft-greedy", "draft-sampling", draft=nearby, draft_max=2)
    assert [check.result for check in checks] == ["pass"] * 4, checks


def test_an_engine_that_accepts_drafts_unchecked_fails(with_draft):
    check, _ = with_draft("draft-sampling", spec="ngram", args="--spec-synth-rates " + ",".join("1" * 48))
    assert check.result == "fail", check.detail


def test_greedy_output_may_differ_only_by_a_near_tie(bare):
    with connect(bare.url, bare.key) as http:
        control = discover(http)
        prompt = tuple(control.client.tokenize("Hello"))
        ranked = control.client.ask(prompt, 1, n_probs=20).top_logprobs

        def judged(first, target=control):
            rest = control.client.ask((*prompt, first), 4, return_tokens=True).tokens
            evidence = draft.Evidence(
                ((Prompt("Hello"), Generation(tokens=(first, *rest), drafted=4)),), Prompt(""), ()
            )
            return draft.check_greedy(evidence, target)

        same, tied, wrong = (judged(ranked[place][0]) for place in (0, 1, -1))
        assert judged(ranked[-1][0], replace(control, repeatable=False)).result == "skip"
    assert (same.result, tied.result, wrong.result) == ("pass", "pass", "fail")
    assert "1 near-tie" in tied.detail


def test_bench_describes_a_bare_server_less_its_key(bare, engine):
    quick = ("--concurrency", 1, "--depth", 32, "--tokens", 4, "--repeats", 1, "--lanes", "greedy")
    setup = onebit_json("bench", "--url", bare.url, *quick, env={"ONEBIT_API_KEY": bare.key})["setup"]
    assert setup["argv"][-2:] == ["--api-key", "***"]
    assert setup["engine"]["hashes"]["llama-server"] == sha256_file(engine)


def test_random_weights_are_judged_only_on_counts(engine):
    report = verify(*real(engine, tiny_models.model()), code=1)
    assert {name for name, result in results(report).items() if result != "skip"} == {
        "cache-reuse",
        "instructions",
        "stability",
    }
    assert not report["passed"]


def test_an_embedding_model(engine, embedding_model):
    assert results(verify(*real(engine, embedding_model)))["embedding"] == "pass"


@pytest.mark.parametrize(
    ("template", "evidence"),
    [
        ("Qwen3.5-4B", "must be at the beginning"),
        ("openai-gpt-oss-120b", "never sees a second system message"),
    ],
)
def test_a_template_that_loses_instructions_fails_unless_requests_are_adapted(engine, template, evidence):
    def checked(**settings):
        settings |= {"model": tiny_models.model(template=template), "llama_server": engine, "device": "cpu"}
        layer = from_command_line(
            {key: str(value) for key, value in settings.items()} | {"threads": "1", "ctx_size": "2k"}
        )
        return verify_setup(Stack((layer,)), print, ["instructions"])[0]

    adapted = checked()
    assert (adapted.result, "(chat, Responses, Anthropic)" in adapted.detail) == ("pass", True), adapted
    assert evidence in checked(adapt="off").detail
