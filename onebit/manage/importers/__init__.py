"""Other tools' setups as profiles: llama-swap files, router presets, scripts, units and running servers."""
