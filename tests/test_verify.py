"""`onebit verify`, on the real engine wherever that can show the behaviour."""

import socket

import pytest

from tests import faulty, faulty_models
from tests.cli import onebit, onebit_json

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


def test_the_real_engine_passes_with_a_draft_that_is_often_rejected(engine, model, tmp_path):
    draft = faulty_models.perturbed(model, tmp_path / "draft.gguf")
    (tmp_path / "tools.jinja").write_text(TOOL_TEMPLATE)
    report = onebit_json(
        "verify", *real(engine, model, 4), "--ubatch-size", 128, "--draft", draft, "--draft-max", 2,
        "--", "--chat-template-file", tmp_path / "tools.jinja", timeout=580,
    )  # fmt: skip
    assert report["passed"]
    assert {name for name, result in results(report).items() if result != "pass"} == {
        "gpu-offload",
        "gpu-scaling",
    }, report


def test_an_engine_that_accepts_drafts_unchecked_fails(engine, model):
    report = onebit_json(
        "verify",
        *real(engine, model, 4, 384),
        "--spec",
        "ngram",
        "--",
        "--spec-synth-len",
        8,
        code=1,
        timeout=580,
    )
    assert results(report)["draft-sampling"] == "fail", report


def test_random_weights_are_skipped(engine, model, tmp_path):
    report = onebit_json(
        "verify", *real(engine, faulty_models.randomised(model, tmp_path / "random.gguf"), 2, 128)
    )
    assert {name for name, result in results(report).items() if result != "skip"} == {
        "cache-reuse",
        "stability",
    }
    assert report["passed"]


def test_an_embedding_model(engine, embedding_model):
    assert results(onebit_json("verify", *real(engine, embedding_model)))["embedding"] == "pass"


def test_a_leak_is_a_failed_check_and_not_a_refusal_to_start(engine, model, tmp_path):
    done = onebit("verify", *real(faulty.program(tmp_path, engine, faults=["leak"]), model), code=1)
    assert "another prompt's" in " ".join(done.stdout.split())
    assert "--parallel 1" in done.stdout


def test_a_url_with_a_key_behind_a_proxy_setting(tmp_path):
    (tmp_path / "key").write_text("s3cret\n")
    with faulty.running(key="s3cret", context=1024) as toy, faulty.running("error") as proxy:
        assert "--api-key-file" in onebit("verify", "--url", toy.url, code=2).stderr
        env = dict.fromkeys(("HTTP_PROXY", "ALL_PROXY", "http_proxy"), proxy.url) | {
            "NO_PROXY": "",
            "no_proxy": "",
        }
        done = onebit("verify", "--url", f"{toy.url}/v1/", "--api-key-file", tmp_path / "key", env=env)
    assert "7 passed" in done.stdout
    assert "s3cret" not in done.stdout + done.stderr


def test_a_server_that_is_not_there():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        report = onebit_json("verify", "--url", f"127.0.0.1:{closed.getsockname()[1]}", code=5)
    assert "is not serving" in report["error"]["message"]


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--url", "ftp://localhost"], "not an HTTP address"),
        (["--url", ""], "not an HTTP address"),
        (["--url", "http://localhost:port"], "not a URL"),
        (["--url", "http://me:pw@localhost:0x"], "not a URL"),
        (["--url", "ftp://localhost", "--threads", 2], "--threads cannot change"),
        (["--api-key-file", "key"], "is for --url"),
    ],
)
def test_bad_usage(args, said):
    assert said in onebit("verify", *args, code=2).stderr
