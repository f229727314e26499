"""Saving slots at a planned stop, and restoring them when the model, engine and KV type are the same."""

import hashlib
from contextlib import suppress
from pathlib import Path

from onebit.config.values import MIB
from onebit.planning.facts import Plan
from onebit.runtime.engine import Engine, error_text
from onebit.runtime.log import Log

_SECONDS_A_SLOT = 120
_LEAST_TOKENS = 32
# Flags that change what a prompt's KV cache holds.
_SHAPING = ("--lora", "--control-vector", "--rope", "--yarn", "--override-kv", "--mmproj", "--swa-full")


def _key(plan: Plan) -> str:
    files = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in plan.facts.model.files]
    shaping = [(each.target, each.value) for each in plan.reasons if each.target.startswith(_SHAPING)]
    engine = plan.facts.engine.identity or str(plan.facts.engine.path)
    return hashlib.sha256(repr((plan.name, files, engine, plan.kv_types, shaping)).encode()).hexdigest()[:24]


class KeptCache:
    """The key is taken before the load, so that a file replaced meanwhile cannot inherit the cache."""

    def __init__(self, plan: Plan, folder: Path, log: Log) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
        self._plan, self._folder, self._log, self._key = plan, folder, log, _key(plan)
        self._limit = plan.facts.stack.settings.keep_cache_limit * MIB

    async def restore(self, engine: Engine) -> None:
        files = sorted(self._folder.glob(f"{self._key}-*.slot"), key=lambda file: -file.stat().st_size)
        for slot, file in zip(range(self._plan.slots), files, strict=False):
            body = {"filename": file.name}
            status, answer = await engine.call(f"/slots/{slot}?action=restore", body, timeout=_SECONDS_A_SLOT)
            if status == 200:
                self._log.info(
                    f"[{self._plan.name}] Restored {answer.get('n_restored')} cached tokens to slot {slot}."
                )
            else:
                self._log.warning(f"[{self._plan.name}] A kept cache was not restored: {error_text(answer)}")
                file.unlink(missing_ok=True)

    async def save(self, engine: Engine) -> None:
        plan = self._plan
        status, slots = await engine.call("/slots", timeout=5)
        if status != 200:
            return
        token_bytes = plan.memory.parts["kv"] / plan.ctx_size
        for slot in slots:
            final = self._folder / f"{self._key}-{slot['id']}.slot"
            partial = final.with_suffix(".part")
            if slot.get("is_processing") or slot.get("n_prompt_tokens", 0) * token_bytes > self._limit:
                continue
            try:
                path = f"/slots/{slot['id']}?action=save"
                status, answer = await engine.call(path, {"filename": partial.name}, timeout=_SECONDS_A_SLOT)
                if status != 200:
                    self._log.warning(f"[{plan.name}] Slot {slot['id']} was not saved: {error_text(answer)}")
                elif answer.get("n_saved", 0) >= _LEAST_TOKENS:
                    partial.replace(final)
                    self._log.info(
                        f"[{plan.name}] Kept {answer['n_saved']} cached tokens of slot {slot['id']}."
                    )
            finally:
                partial.unlink(missing_ok=True)
            self._trim()

    def _trim(self) -> None:
        """Oldest out first, over all models."""
        with suppress(OSError):
            room = self._limit
            for file in sorted(self._folder.iterdir(), key=lambda each: -each.stat().st_mtime_ns):
                if (size := file.stat().st_size) > room:
                    file.unlink()
                else:
                    room -= size
