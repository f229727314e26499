"""onebit, with the speeds that decide a copy given instead of measured, so that it decides alike on any machine.

It also takes any moment without a request for an idle one.
"""

import sys
from functools import partial

from onebit.cli.main import main
from onebit.gateway import proxy
from onebit.scheduler.model_queue import ModelQueue
from onebit.scheduler.state import Costs, Speed
from onebit.server import corrections

COMMAND = (sys.executable, "-P", __file__)


def given_costs(sizes):
    """500 tokens a second are computed, and 1.5 GB copied. No sample is large enough to change that."""
    prefill, saving, restoring = (Speed(each, least_amount=sys.maxsize) for each in (500, 1.5e9, 1.5e9))
    return Costs(sizes, prefill, saving, restoring)


if __name__ == "__main__":
    proxy.ModelQueue = partial(ModelQueue, new_costs=given_costs)
    corrections.IDLE_SECONDS = 0
    main()
