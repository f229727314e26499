"""A seeded soak on the real engine: requests under random kills, freezes, reloads and hang-ups.

`python -m tests.soak [REQUESTS [SEED]]` runs the long version.
"""

import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from scripts import testbed
from tests.serving import alive, chat_body, events, serving, until


def one_request(server, seed):
    """Gives `answered`, `hung up` or the cause of an explicit failure. Anything else raises."""
    chance = random.Random(seed)
    count, stream = chance.randint(2, 12), chance.random() < 0.6
    text = f"{seed} " + "word " * chance.choice([1, 1, 1, 20, 20, 20, 20, 300])
    body = chat_body(text, max_tokens=count, stream=stream, ignore_eos=True)
    if chance.random() < 0.1:
        with server.send_raw(body):
            time.sleep(chance.random())
        return "hung up"
    response = server.http.post("/v1/chat/completions", json=body, timeout=300)
    last = events(response.text)[-1] if stream and response.status_code == 200 else response.json()
    if "error" in last:
        assert "[DONE]" not in response.text
        assert last["error"].get("cause") in ("killed", "frozen", "stalled", "stopped"), last
        return f"failed: {last['error']['cause']}"
    assert last["timings"]["predicted_n"] == count, last
    assert not stream or response.text.endswith("data: [DONE]\n\n")
    return "answered"


def soak(home, requests, seed, faults):
    config, chance = home / "config.yaml", random.Random(seed)
    options = ("--device", "cpu", "--threads", "1", "-np", "4", "--stall-timeout", "3", "--no-self-check")
    config.write_text("ctx_size: 1024")
    with serving(
        testbed.chat_model(), "--llama-server", testbed.pinned_engine(), *options, "--", "-kvu"
    ) as server:
        onebit = psutil.Process(server.process.pid)
        descriptors, pids, outcomes, lock = onebit.num_fds(), set(), Counter(), threading.Lock()
        kinds = ["kill", "freeze", "reload"] * faults
        schedule = dict(zip(chance.sample(range(requests - 8), faults), kinds, strict=False))

        def step(at):
            if fault := schedule.get(at):
                with lock:
                    server.wait_ready()
                    pids.add(pid := server.model()["engine_pid"])
                    if fault == "reload":
                        config.write_text(f"ctx_size: {chance.choice([1024, 2048])}\nargs: --seed {at}")
                        server.instance.post("/onebit/reload")
                    elif pid:
                        with suppress(ProcessLookupError):
                            os.kill(pid, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
                        until(lambda: not alive(pid))
                    outcomes[f"fault: {fault}"] += 1
            return one_request(server, seed * 100000 + at)

        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(step, range(requests)))
        outcomes.update(results)
        server.wait_ready()
        until(lambda: (server.model()["busy"], server.model()["queued"]) == (0, 0))
        assert not any(slot["is_processing"] for slot in server.http.get("/slots").json())
        server.http.close()
        until(lambda: onebit.num_fds() <= descriptors + 1, what="descriptors to be closed")
        (child,) = onebit.children()
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert not [pid for pid in (*pids, child.pid) if pid and alive(pid)]
    assert not list(Path(server.instance.socket).parent.glob(f"{onebit.pid}-*"))
    return outcomes


if __name__ == "__main__":
    total, chosen_seed = (int(word) for word in [*sys.argv[1:], *["1000", "1"][len(sys.argv) - 1 :]])
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ONEBIT_HOME"] = folder
        print(json.dumps(soak(Path(folder), total, chosen_seed, total // 33), indent=2, sort_keys=True))
