"""`onebit worker`."""

from onebit.cli.options import Given, with_settings

_SETTINGS = (
    "device",
    "gpu",
    "threads",
    "engine",
    "llama_server",
    "env",
    "unset_env",
    "ignore_rule",
    "stall_timeout",
)


@with_settings(
    only=(*_SETTINGS, "max_restarts", "host", "port", "allow_unauthenticated"), defaults={"port": 50052}
)
def worker(given: Given) -> None:
    """Lend this machine's device to another's `serve --rpc`. RPC has no authentication: use a tunnel."""
    from onebit.server.worker import run_worker

    run_worker(given.stack())
