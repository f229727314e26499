"""Registering and starting a server from its command line."""

from pathlib import Path

from onebit.builds.store import EngineRecord
from onebit.config.layers import Stack
from onebit.engines.chat_server.kind import ChatServer
from onebit.engines.kind import EngineToAdd
from onebit.engines.openai import planning
from onebit.engines.openai.planning import CommandPlan, plan_command
from onebit.engines.running import Address, Port
from onebit.errors import UsageError
from onebit.plan.values import Plan

_ROUTES = (
    "chat/completions completions embeddings rerank messages/count_tokens audio/speech audio/transcriptions"
)


class OpenAIServer(ChatServer):
    name = "openai"
    routes = tuple(f"/v1/{each}" for each in _ROUTES.split())

    def inspect(self, asked: EngineToAdd) -> EngineRecord:
        if asked.binary or asked.family or asked.command is None:
            raise UsageError(
                "--kind openai takes --command, and neither --binary nor --family.",
                "For example: --command 'vllm serve {model} --host {host} --port {port}'.",
            )
        words = planning.parse(asked.command)
        program = Path(planning.split_assignments(words)[1][0])
        return EngineRecord(asked.name, program, kind=self.name, command=words, devices=())

    def plan(self, stack: Stack, strict: bool) -> Plan:
        return plan_command(stack, strict)

    def command(self, plan: Plan, address: Address) -> list[str]:
        assert isinstance(plan, CommandPlan) and isinstance(address, Port)
        return [
            word.replace("{port}", str(address.number)) if at in plan.port_words else word
            for at, word in enumerate(plan.argv)
        ]

    def model_field(self, plan: Plan) -> str:
        assert isinstance(plan, CommandPlan)
        return plan.model_field
