"""Other tools' files as profiles: llama-swap, llama-server's router presets, and launch scripts."""
