"""The work of coding agents: conversations that share a system prompt and grow."""
