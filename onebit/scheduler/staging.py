"""Making a slot ready for the request that has been granted it, and noting what it holds afterwards."""

import asyncio
import time
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from onebit.engines.base import EngineRequest
from onebit.engines.slots import SlotAbility
from onebit.engines.usage import Usage
from onebit.gateway.records import Record
from onebit.scheduler.copier import Copier
from onebit.scheduler.explain import shortfall
from onebit.scheduler.fingerprint import Conversation
from onebit.scheduler.scheduler import Grant, Scheduler
from onebit.scheduler.slot_choice import worth_saving_start
from onebit.scheduler.state import BYTES_A_TOKEN, EMPTY, Cached


class Staging:
    def __init__(self, scheduler: Scheduler, grant: Grant, record: Record) -> None:
        self._scheduler, self._grant, self._record = scheduler, grant, record
        self._slot = grant.choice.slot
        self._before = self._slot.cached
        self._expected = grant.choice.reused
        self._restored = False
        self._computed_ahead = 0

    async def _uninterrupted(self, work: Coroutine[Any, Any, Any]) -> None:
        """A copy serves other conversations too, so it runs to its end even if this client hangs up."""
        self._grant.copying = self._scheduler.tasks.spawn(work)
        await asyncio.shield(self._grant.copying)

    async def _copy(self, copier: Copier) -> None:
        scheduler, choice = self._scheduler, self._grant.choice
        displaced = [slot.cached for slot in choice.park]
        for slot in choice.park:
            await copier.park(slot)
        for slot in choice.clear:
            await copier.clear(slot)
            slot.user = None
        if choice.source:
            self._restored = await copier.bring_back(self._slot, choice.source)
        scheduler.fulfil(self._grant, displaced)

    async def _match_scales(self, copier: Copier, has_own: bool) -> None:
        """Keeps a request from a cache that was computed with other adapters. Older engines would reuse it."""
        need, choice, scheduler = self._grant.need, self._grant.choice, self._scheduler
        is_sure = (need.steerable or need.asked_slot is not None) and not choice.also
        for slot in [choice.slot] if is_sure else scheduler.state.slots:
            if has_own:
                slot.scales = None
            elif slot.user in (None, need) and slot.scales != (scales := scheduler.engine.scale_changes):
                await copier.clear(slot)
                slot.scales = scales

    async def _share_start(
        self, ability: SlotAbility, copier: Copier, path: str, document: dict[str, Any]
    ) -> None:
        scheduler, grant, state = self._scheduler, self._grant, self._scheduler.state
        content, began = grant.need.content.start(), time.monotonic()
        seen = [self._before, *(slot.cached for slot in state.slots), *scheduler.parked.files]
        seen_before = any(each.content.extends(content) for each in seen)
        self._slot.cached, grant.unfinished = Cached(content, used_at=began), True
        answer = await ability.prefill(scheduler.engine, path, document, self._slot.id)
        grant.unfinished = False
        if answer is None:  # The request itself will meet the same error, and report it.
            self._slot.cached = EMPTY
            return
        usage = Usage()
        usage.read_whole(answer)
        self._computed_ahead, self._expected = usage.computed_tokens, usage.prompt_tokens
        state.costs.prefill.saw(usage.computed_tokens, usage.prefill_seconds or time.monotonic() - began)
        start = self._slot.cached = Cached(content, usage.prompt_tokens, grant.need.number, began)
        if worth_saving_start(state, start, seen_before or scheduler.others_wait_for(start)):
            await self._uninterrupted(copier.park(self._slot))

    async def prepare(self, request: EngineRequest, conversation: Conversation | None) -> None:
        scheduler, grant, record = self._scheduler, self._grant, self._record
        ability, copier, need, choice = (
            scheduler.engine.kind.slots,
            scheduler.copier,
            grant.need,
            grant.choice,
        )
        if not ability or not copier:
            return
        for slot in (choice.slot, *choice.also, *choice.clear):
            if not need.content.extends(slot.cached.content):
                scheduler.parked.note_lost(slot.cached, "evicted")
        if choice.park or choice.clear or choice.source:
            began = time.monotonic()
            await self._uninterrupted(self._copy(copier))
            record.queue_seconds += time.monotonic() - began
        if ability.adapters(scheduler.engine.plan):
            await self._match_scales(copier, has_own=not ability.wishes(request).copyable)
        record.usage.sent_at = time.monotonic()
        if choice.share_start and conversation:
            await self._share_start(ability, copier, request.path, conversation.start_alone(request.document))
            scheduler.fulfil(grant, list(grant.promised))
        if need.steerable and len(scheduler.state.slots) > 1:
            ability.steer(request, self._slot.id)
        record.slot = self._slot.id if need.steerable or need.asked_slot is not None else None
        record.cache = grant.explanation or None
        self._before = self._slot.cached

    def finish(self, engine_is_done: bool, succeeded: bool) -> None:
        """Notes what the slot holds now that the request has ended, and what it showed of the speeds."""
        self._grant.unfinished = not engine_is_done
        scheduler, need, usage = self._scheduler, self._grant.need, self._record.usage
        now, costs = time.monotonic(), scheduler.state.costs
        if engine_is_done and not succeeded:  # The engine refused it, and so never put it in the slot.
            self._slot.cached = replace(self._before, used_at=now) if self._before.tokens else EMPTY
            return
        tokens = usage.prompt_tokens + usage.completion_tokens or need.content.size // BYTES_A_TOKEN
        self._slot.cached, self._slot.copyable = Cached(need.content, tokens, need.number, now), need.copyable
        for slot in self._grant.choice.also:
            slot.cached = Cached(tokens=tokens, used_at=now)
        scheduler.parked.note_use(need.content)
        if not (usage.succeeded and usage.tells_of_cache):
            return
        costs.prefill.saw(usage.computed_tokens, usage.prefill_seconds or now - usage.sent_at)
        scheduler.reused_tokens += max(usage.cached_tokens - self._computed_ahead, 0)
        if said := self._record.cache:
            self._record.cache = shortfall(said, self._expected, usage.cached_tokens)
        if self._restored and scheduler.copier:
            if usage.cached_tokens:
                scheduler.copier.note_success()
            else:
                scheduler.copier.note_setback(
                    "The engine reused nothing of a conversation that was brought back"
                )
        self._record.computed_ahead = min(self._computed_ahead, usage.cached_tokens)
