"""The daemon: its port, its start checks, reloads, and what it tells systemd."""
