"""Making a slot ready for the request that has been granted it, and noting what it holds afterwards."""

import asyncio
import time
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from onebit.engines.running import EngineRequest, UnservableError
from onebit.engines.slots import SlotApi
from onebit.engines.usage import Usage
from onebit.scheduler.copier import SlotCopier
from onebit.scheduler.explain import NOT_WORTH_COPYING, shortfall
from onebit.scheduler.fingerprint import Conversation
from onebit.scheduler.request import RequestStats
from onebit.scheduler.scheduler import Grant, Scheduler
from onebit.scheduler.slot_choice import worth_saving_prefix
from onebit.scheduler.state import BYTES_A_TOKEN, EMPTY, Cached

_LONG_SECONDS = 2


class SlotSetup:
    def __init__(self, scheduler: Scheduler, grant: Grant, stats: RequestStats) -> None:
        self._scheduler, self._grant, self._stats = scheduler, grant, stats
        self._slot = grant.choice.slot
        self._before = self._slot.cached
        self._expected = grant.choice.reused
        self._restored = False
        self._computed_ahead = 0
        self._key_id = grant.request.caller.key_id

    async def _uninterrupted(self, work: Coroutine[Any, Any, Any]) -> None:
        """A copy serves other conversations too, so it runs to its end even if this client hangs up."""
        self._grant.copying = self._scheduler.tasks.spawn(work)
        await asyncio.shield(self._grant.copying)

    async def _copy(self, copier: SlotCopier) -> None:
        scheduler, choice = self._scheduler, self._grant.choice
        displaced = [slot.cached for slot in choice.park]
        for slot in choice.park:
            await copier.park(slot)
        for slot in choice.clear:
            await copier.clear(slot)
            slot.request = None
        if choice.source:
            self._restored = await copier.restore(self._slot, choice.source)
            if self._restored:
                self._slot.key_ids = {self._key_id}
        scheduler.end_pending(self._grant, displaced)

    async def _match_scales(self, copier: SlotCopier, has_own: bool) -> None:
        """Keeps a request from a cache that was computed with other adapters. Older engines would reuse it."""
        request, choice, scheduler = self._grant.request, self._grant.choice, self._scheduler
        is_sure = (request.can_pin_slot or request.asked_slot is not None) and not choice.also
        for slot in [choice.slot] if is_sure else scheduler.state.slots:
            if has_own:
                slot.scales = None
            elif slot.request in (None, request) and slot.scales != (
                scales := scheduler.engine.scale_changes
            ):
                await copier.clear(slot)
                slot.scales = scales

    async def _meets_another_key(self, copier: SlotCopier, is_form: bool) -> bool:
        """Whether the engine could still reuse another key's tokens for this request.

        A request in JSON can forbid that itself, at no cost. Emptying the slot waits for a step of the engine, but
        then a prompt that is read in two goes, or that its client gives up and sends again, is not computed twice.
        """
        scheduler, request, own = self._scheduler, self._grant.request, {self._key_id}
        plan = scheduler.engine.plan
        if plan.mode != "chat":  # Its slots are not followed. An engine for sound reuses nothing.
            return plan.writes_text and request.caller.key is not None and not is_form
        slots = scheduler.state.slots if request.may_take_any_slot else [self._slot]
        is_long = self._grant.choice.share_prefix or self._slot.reads_until > time.monotonic() + _LONG_SECONDS
        for slot in slots:
            if (
                slot.key_ids - own
                and slot.request is request
                and (is_long or is_form or request.may_take_any_slot)
            ):
                await self._uninterrupted(copier.clear(slot))
            slot.key_ids |= own
        scheduler.key_ids |= own
        from_anywhere = plan.parking.engine_keeps_prompts and scheduler.key_ids != own
        mixed = [slot for slot in slots if slot.key_ids != own]
        if is_form and (from_anywhere or any(slot.request in (None, request) for slot in mixed)):
            raise UnservableError(
                503, "The engine's cache holds another key's prompt. `onebit reload` may mend that."
            )
        return not is_form and bool(from_anywhere or mixed)

    async def _share_prefix(
        self, slot_api: SlotApi, copier: SlotCopier, path: str, document: dict[str, Any]
    ) -> None:
        scheduler, grant, state = self._scheduler, self._grant, self._scheduler.state
        content, began = grant.request.content.prefix(), time.monotonic()
        seen_before = self._before.content.extends(content) or state.has_seen(content, grant.request)
        self._slot.cached, grant.unfinished = Cached(content, used_at=began), True
        answer = await slot_api.prefill(scheduler.engine, path, document, self._slot.id)
        grant.unfinished = False
        if answer is None:  # The request itself will meet the same error, and report it.
            self._slot.cached = EMPTY
            return
        usage = Usage()
        usage.read_body(answer)
        self._computed_ahead, self._expected = usage.computed_tokens, usage.prompt_tokens
        state.costs.prefill.saw(usage.computed_tokens, usage.prefill_seconds or time.monotonic() - began)
        prefix = self._slot.cached = Cached(content, usage.prompt_tokens, grant.request.number, began)
        if worth_saving_prefix(state, prefix, seen_before or scheduler.others_wait_for(prefix)):
            await self._uninterrupted(copier.park(self._slot))

    async def prepare(self, outgoing: EngineRequest, conversation: Conversation | None) -> None:
        scheduler, grant, stats = self._scheduler, self._grant, self._stats
        slot_api, copier = scheduler.engine.capabilities.slots, scheduler.copier
        request, choice = grant.request, grant.choice
        if not slot_api or not copier:
            return
        is_pinned = request.can_pin_slot or request.asked_slot is not None
        stats.slot = self._slot.id if is_pinned else None
        for slot in (choice.slot, *choice.also, *choice.clear):
            if not request.content.extends(slot.cached.content):
                by_choice = slot not in choice.park and scheduler.state.has_room_to_park(slot)
                scheduler.parked.note_evicted(slot.cached, NOT_WORTH_COPYING if by_choice else "evicted")
        if choice.park or choice.clear or choice.source:
            began = time.monotonic()
            await self._uninterrupted(self._copy(copier))
            stats.queue_seconds += time.monotonic() - began
        options = slot_api.options(outgoing)
        if slot_api.adapters(scheduler.engine.plan):
            await self._match_scales(copier, has_own=not options.copyable)
        meets_another_key = not options.is_stateless and await self._meets_another_key(
            copier, is_form=not outgoing.document
        )
        stats.usage.sent_at = time.monotonic()
        if meets_another_key:
            slot_api.forbid_reuse(outgoing)
            self._expected = 0
        elif choice.share_prefix and conversation:
            await self._share_prefix(
                slot_api, copier, outgoing.path, conversation.prefix_alone(outgoing.document)
            )
        if grant.pending:
            scheduler.end_pending(grant, list(grant.pending))
        if is_pinned and len(scheduler.state.slots) > 1:
            slot_api.pin_slot(outgoing, self._slot.id)
        stats.cache = grant.explanation or None
        self._before = self._slot.cached

    def finish(self, engine_finished: bool, succeeded: bool) -> None:
        """Notes what the slot holds now that the request has ended, and what it showed of the speeds."""
        self._grant.unfinished = not engine_finished
        scheduler, request, usage = self._scheduler, self._grant.request, self._stats.usage
        now, costs = time.monotonic(), scheduler.state.costs
        if not request.may_take_any_slot and (succeeded or usage.first_token_at is not None):
            self._slot.key_ids = {self._key_id}
        if len(self._slot.key_ids) > 1:
            self._slot.cached = EMPTY
            return
        if engine_finished and not succeeded:  # The engine refused it, and so never put it in the slot.
            self._slot.cached = replace(self._before, used_at=now) if self._before.tokens else EMPTY
            return
        guess = min(request.content.size // BYTES_A_TOKEN, scheduler.engine.plan.limits.longest_context)
        tokens = usage.prompt_tokens + usage.completion_tokens or guess
        self._slot.cached, self._slot.copyable = (
            Cached(request.content, tokens, request.number, now),
            request.copyable,
        )
        for slot in self._grant.choice.also:
            slot.cached = Cached(tokens=tokens, used_at=now)
        scheduler.parked.note_use(request.content)
        if not (usage.succeeded and usage.tells_of_cache):
            return
        costs.prefill.saw(usage.computed_tokens, usage.prefill_seconds or now - usage.sent_at)
        scheduler.reused_tokens += max(usage.cached_tokens - self._computed_ahead, 0)
        if said := self._stats.cache:
            self._stats.cache = shortfall(said, self._expected, usage.cached_tokens)
        if self._restored and scheduler.copier:
            if usage.cached_tokens:
                scheduler.copier.note_success()
            else:
                scheduler.copier.note_setback(
                    "The engine reused nothing of a conversation that was brought back"
                )
        self._stats.computed_ahead = min(self._computed_ahead, usage.cached_tokens)
