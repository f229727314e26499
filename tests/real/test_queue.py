"""Who goes when, on the real engine. A frozen engine holds the requests for as long as a test needs."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support import tiny_models
from tests.support.serving import chat_body, serving, until


def options(engine, *more):
    quiet = ("--device", "cpu", "--threads", "1", "--no-self-check")
    return (tiny_models.model(), "--llama-server", engine, *quiet, *more)


@contextmanager
def frozen(server):
    os.kill(pid := server.model()["engine_pid"], signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def ended(server):
    listed = server.http.get("/onebit/requests").json()["requests"]
    return [each["program"] for each in listed if each["route"] == "/v1/chat/completions"]


def send(pool, server, name, text="Hello", **more):
    body = chat_body(f"{name} {text}", **more)
    return pool.submit(server.http.post, "/v1/chat/completions", json=body, headers={"User-Agent": name})


def test_requests_that_wait_through_a_restart_keep_their_order(engine):
    names = [f"client-{at}" for at in range(8)]
    with serving(*options(engine, "-np", "1", "-c", "1024")) as server, ThreadPoolExecutor(9) as pool:
        os.kill(pid := server.model()["engine_pid"], signal.SIGSTOP)
        send(pool, server, "lost")
        until(lambda: server.model()["busy"] == 1)
        answers = []
        for name in names:
            answers.append(send(pool, server, name))
            until(lambda: server.model()["queued"] == len(answers))
        os.kill(pid, signal.SIGKILL)
        assert [each.result().status_code for each in answers] == [200] * 8
        assert [name for name in ended(server) if name != "lost"] == names


def test_a_small_request_runs_at_once_beside_a_long_one_that_waits_for_room(engine):
    long_text = "of " * 6500
    with (
        serving(*options(engine, "-np", "4", "-c", "16384", "--", "-kvu")) as server,
        ThreadPoolExecutor() as pool,
    ):
        endless = chat_body(long_text, max_tokens=32000, ignore_eos=True, stream=True)
        with server.send_raw(endless):
            until(lambda: server.model()["busy"] == 1)
            second = send(pool, server, "long", long_text, max_tokens=32000, stop=list("aeiou"))
            until(lambda: any(each["program"] == "long" for each in running(server)))
            assert (
                send(pool, server, "small", max_tokens=32000, stop=list("aeiou")).result().status_code == 200
            )
            assert not second.done()
        assert second.result().status_code == 200


def running(server):
    return server.http.get("/onebit/requests").json()["running"]


def test_a_hang_up_while_the_shared_start_is_computed_strands_nobody(engine):
    system = {"role": "system", "content": "the rules of " * 400}

    def body(name):
        return {"messages": [system, {"role": "user", "content": name}], "max_tokens": 2}

    with serving(*options(engine, "-np", "2", "-c", "4096")) as server, ThreadPoolExecutor() as pool:
        short = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
        assert server.chat(messages=short).status_code == 200  # onebit learns the template.
        until(lambda: server.model()["busy"] == 0)
        with frozen(server), server.send_raw(body("first")):
            until(lambda: server.model()["busy"] == 1, 10)
            sibling = pool.submit(server.http.post, "/v1/chat/completions", json=body("second"))
            until(lambda: server.model()["queued"] == 1)
            assert server.model()["busy"] == 1
        assert sibling.result().status_code == 200
        until(lambda: server.model()["busy"] == 0)
