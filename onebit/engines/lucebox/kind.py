"""Registering and starting Lucebox, and naming its failures."""

from collections.abc import Iterable

from onebit.builds import registering, trees
from onebit.builds.store import EngineRecord
from onebit.config.layers import Stack
from onebit.engines.chat_server.kind import ChatServer
from onebit.engines.chat_server.translation import CHAT, Habits
from onebit.engines.faults import Sign
from onebit.engines.kind import EngineToAdd
from onebit.engines.lucebox.planning import plan_lucebox, read_usage
from onebit.engines.running import LOOPBACK, Address, Port, RunningEngine
from onebit.errors import UsageError
from onebit.plan.values import Notice, Plan

_BINARIES = ("luce_server", "dflash_server")
_SEE_PLAN = "See `onebit plan` for where it comes from."


class Lucebox(ChatServer):
    name = "lucebox"
    routes = (CHAT, "/v1/messages/count_tokens")
    # Only an unstreamed answer states how much of the draft was accepted.
    habits = Habits(needs_a_limit=True, says_stop_at_the_limit=True, longest_unstreamed=1024)
    signs = (
        Sign(
            "bad-argument",
            (r"\[server\] unknown option:|--max-concurrency must|--kv-pool-tokens requires",),
            "The engine rejected an argument",
            _SEE_PLAN,
        ),
        Sign(
            "engine-too-old",
            (r"unsupported model architecture",),
            "The engine does not know this model",
            "Build a newer Lucebox, or use llama-server.",
        ),
        Sign(
            "no-gpu",
            (r"target backend init failed",),
            "The engine found no GPU",
            "Run `onebit doctor`.",
            retryable=True,
        ),
        Sign(
            "out-of-memory",
            (r"pool init failed",),
            "The engine could not allocate its context",
            "Close other users of the GPU, or lower the context.",
            retryable=True,
        ),
        Sign(
            "load-failed",
            (r"concurrent paged DFlash2 requires",),
            "The engine cannot speculate in lanes with this setup",
            "Use --parallel 1, or --spec none.",
        ),
        Sign("load-failed", (r"draft load:",), "The engine could not load the draft", "Check --draft."),
        Sign("load-failed", (r"target load:",), "The engine could not load the model", "Check its file."),
    )

    def inspect(self, asked: EngineToAdd) -> EngineRecord:
        if asked.command or asked.family or asked.binary is None:
            raise UsageError(
                "--kind lucebox takes --binary, and neither --command nor --family.",
                f"Give the path of {' or '.join(_BINARIES)}.",
            )
        binary = registering.locate_binary(asked.binary, _BINARIES)
        read_usage(binary)
        hashes = trees.hash_files(binary, [])
        return EngineRecord(asked.name, binary, kind=self.name, devices=("hip",), hashes=hashes)

    def plan(self, stack: Stack, strict: bool) -> Plan:
        return plan_lucebox(stack, strict)

    def command(self, plan: Plan, address: Address) -> list[str]:
        assert isinstance(address, Port)
        return [*plan.argv, "--host", LOOPBACK, "--port", str(address.number)]

    async def is_responsive(self, engine: RunningEngine, timeout: float) -> bool | None:
        """It answers this while it computes, and also while its GPU hangs. Streams show the latter."""
        return (await engine.call("/health", timeout=timeout))[0] > 0

    def load_warnings(self, plan: Plan, lines: Iterable[str]) -> list[Notice]:
        line = next((each for each in lines if "spec decode will use AR fallback" in each), None)
        if not line or not plan.speculation:
            return []
        return [
            Notice(
                "no-speculation", f"The engine runs without its draft: {line.strip()[:400]}", "Check --draft."
            )
        ]
