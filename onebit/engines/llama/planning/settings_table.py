"""Which of onebit's settings, and which fields of a request, stand for which of llama-server's flags."""

PLAIN_FLAGS = {
    "-np": "parallel",
    "-c": "ctx_size",
    "--spec-draft-n-max": "draft_max",
    "-fa": "flash_attn",
    "-ngl": "gpu_layers",
    "-b": "batch_size",
    "-ub": "ubatch_size",
    "-t": "threads",
    "--cache-ram": "cache_ram",
    "-ctk": "cache_type",
    "-ctv": "cache_type",
}
"""The setting's value is the flag's value. `cache_type` sets two flags."""

LIFTED_FLAGS = {
    "-m": "model",
    "-md": "draft",
    "--mmproj": "mmproj",
    "--rpc": "rpc",
    "--alias": "alias",
    "--embedding": "embedding",
    "--reranking": "reranking",
    "--sleep-idle-seconds": "idle_unload",
    "--max-pause": "max_pause",
}
"""onebit itself acts on these, so one that is passed through becomes its setting. A switch means true."""

SETTING_OF_FLAG = PLAIN_FLAGS | LIFTED_FLAGS
"""Every flag that a setting says as well."""

_WORKED_OUT_FROM = {"ctx_per_slot": "-c", "spec": "--spec-type", "device": "--device", "gpu": "--device"}
_NAMED_ALIKE = (
    "top-k top-p min-p repeat-penalty repeat-last-n presence-penalty frequency-penalty xtc-probability "
    "xtc-threshold dry-multiplier dry-base dry-allowed-length dry-penalty-last-n chat-template-kwargs"
)
FIELD_OF_FLAG = {
    "--temp": "temperature",
    "-s": "seed",
    "--typical": "typical_p",
    **{f"--{name}": name.replace("-", "_") for name in _NAMED_ALIKE.split()},
}
"""Those whose value, read as JSON, is the field's."""
FIELD_LIKE_FLAG = {
    "-n": "max_tokens",
    "-rea": "enable_thinking",
    "--reasoning": "enable_thinking",
    "--reasoning-effort": "reasoning_effort",
    "--reasoning-budget": "reasoning_budget_tokens",
}
"""Those whose value or reach differs a little from the field's."""


def flags_decided_by(setting: str) -> list[str]:
    """The flags that this setting replaces when a weaker layer passed them through."""
    if setting in _WORKED_OUT_FROM:
        return [_WORKED_OUT_FROM[setting]]
    return [key for key, name in PLAIN_FLAGS.items() if name == setting]
