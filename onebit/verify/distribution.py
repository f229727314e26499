"""A permutation test of whether two sets of token sequences come from one distribution.

Whole sequences change sides, so tokens within one may depend on each other in any way. When both sets
are drawn from the same distribution, the p-value is at most ALPHA in at most that share of runs.
"""

import math
import random
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import pairwise
from operator import itemgetter
from statistics import fmean, pstdev

ALPHA = 0.001
_SHUFFLES = 3999
_ENOUGH_EXCEEDING = 40
_COMMONEST = 8

Tokens = Sequence[Hashable]


def _features(pooled: Sequence[Tokens]) -> list[list[float]]:
    """Standardised columns. Each is computed blind to which side a sequence is from."""
    pairs = [list(pairwise(sample)) for sample in pooled]
    # The first token comes from the prompt's batch and is never drafted.
    singles = [list(sample[1:]) for sample in pooled]
    placed = [list(enumerate(sample))[1:] for sample in pooled]
    columns: list[list[float]] = []
    kinds: tuple[Sequence[Sequence[object]], ...] = (singles, pairs, placed)
    for rows in kinds:
        counts = Counter(item for row in rows for item in row)
        columns += [[float(row.count(item)) for row in rows] for item, _ in counts.most_common(_COMMONEST)]
        # Accepting too much of a draft makes text more typical, or less, in every place at once.
        columns.append([sum(math.log(counts[item]) for item in row) for row in rows])
    scales = [(column, fmean(column), pstdev(column)) for column in columns]
    return [[(value - mean) / spread for value in column] for column, mean, spread in scales if spread > 1e-9]


def p_value(first: Sequence[Tokens], second: Sequence[Tokens], rng: random.Random) -> float | None:
    """None when all sequences are alike, so that there is no distribution to compare."""
    columns = _features([*first, *second])
    if not columns:
        return None
    everyone = range(len(first) + len(second))

    def distance(side: Sequence[int]) -> float:
        pick = itemgetter(*side)
        return max(abs(math.fsum(pick(column))) for column in columns)

    seen = distance(range(len(first))) - 1e-9
    exceeding = 0
    for done in range(1, _SHUFFLES + 1):
        exceeding += distance(rng.sample(everyone, len(first))) >= seen
        if exceeding == _ENOUGH_EXCEEDING:
            return exceeding / done
    return (exceeding + 1) / (_SHUFFLES + 1)
