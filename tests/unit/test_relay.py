"""What a client's leaving means for the request that it leaves."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from onebit.engines.base import EngineRequest
from onebit.gateway.records import Record
from onebit.gateway.relay import Relay
from onebit.gateway.routes import route_of
from onebit.runtime.engine import Work

TOKEN = b'data: {"choices":[{"delta":{"content":"Hi"}}]}\n\n'


@pytest.mark.parametrize(("sent", "succeeded"), [(TOKEN, False), (TOKEN + b"data: [DONE]\n\n", True)])
def test_a_client_that_leaves_after_the_last_event_has_had_its_answer(sent, succeeded):
    path = "/v1/chat/completions"
    link = Mock(status=200, headers=[("Content-Type", "text/event-stream")], head=AsyncMock())
    link.read = AsyncMock(side_effect=[sent, asyncio.CancelledError])
    request = SimpleNamespace(method="POST", raw_headers=())
    call = SimpleNamespace(request=request, route=route_of("POST", path), record=Record(), document={})
    relay = Relay(call, AsyncMock(), Mock(connect=AsyncMock(return_value=link)), Work(1), "log")
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(relay.run(EngineRequest(path, {}, b"{}")))
    assert (relay.whole, call.record.usage.succeeded) == (succeeded, succeeded)
