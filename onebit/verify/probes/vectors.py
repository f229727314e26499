"""Embedding and reranking models: an input's result must not depend on its neighbours."""

import math
import random
from functools import partial

from onebit.server.markers import sentence
from onebit.verify.client import Client, ServerError, concurrently
from onebit.verify.results import Check
from onebit.verify.workloads import function
from onebit.wire import dig

_HINT = "Inputs are mixed within a batch, or the back end computes garbage. Try --parallel 1 or --device cpu."


def compute(client: Client, mode: str, text: str) -> list[float]:
    """Gives a text's embedding, or from a reranker its one score."""
    if mode == "embedding":
        path = "/v1/embeddings"
        found = dig(client.post(path, {"input": text}), "data", 0, "embedding")
    else:
        path, body = "/v1/rerank", {"query": "Who crossed the river?", "documents": [text]}
        found = [dig(client.post(path, body), "results", 0, "relevance_score")]
    if not isinstance(found, list) or not found:
        raise ServerError(f"{path} answered without numbers.")
    return [float(each) if isinstance(each, int | float) else math.nan for each in found]


def check_vectors(client: Client, mode: str) -> Check:
    ask, rng = partial(compute, client, mode), random.Random()
    texts = [
        "The farmer crossed the river.",
        sentence(rng) + sentence(rng),
        function(rng),
        "Seven is a prime.",
    ]
    alone = [ask(text) for text in texts]
    batched = concurrently(ask, texts)
    if not all(math.isfinite(number) for vector in alone + batched for number in vector):
        return Check("fail", "Results hold values that are not numbers (NaN).", _HINT)
    spread = max(math.dist(one, other) for one in alone for other in alone)
    if not spread:
        return Check("fail", "Different inputs all get the same result.", _HINT)
    drift = max(map(math.dist, alone, batched)) / spread
    detail = f"Sent at once, {len(texts)} results moved by {drift:.1%} of the distance between inputs."
    return Check("fail", detail, _HINT) if drift > 0.25 else Check("pass", detail)
