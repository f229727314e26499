"""Working with a running server: its log, a chat, a coding agent."""
