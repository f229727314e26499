"""llama-server's flags that only give a request's field its default."""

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
