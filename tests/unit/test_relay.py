"""What a client's leaving means for the request that it leaves."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from onebit.engines.running import EngineRequest
from onebit.gateway.relay import Relay
from onebit.runtime.engine import ActiveRequest
from tests.support.apis import call_to

TOKEN = b'data: {"choices":[{"delta":{"content":"Hi"}}]}\n\n'


@pytest.mark.parametrize(("sent", "succeeded"), [(TOKEN, False), (TOKEN + b"data: [DONE]\n\n", True)])
def test_a_client_that_leaves_after_the_last_event_has_had_its_answer(sent, succeeded):
    path = "/v1/chat/completions"
    link = Mock(status=200, headers=[("Content-Type", "text/event-stream")], head=AsyncMock())
    link.read = AsyncMock(side_effect=[sent, asyncio.CancelledError])
    call = call_to(path, {})
    call.engine_api = call.api
    relay = Relay(call, Mock(connect=AsyncMock(return_value=link)), ActiveRequest(1), "log")
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(relay.run(EngineRequest(path, {}, b"{}")))
    assert (relay.engine_finished, call.record.usage.succeeded) == (succeeded, succeeded)
