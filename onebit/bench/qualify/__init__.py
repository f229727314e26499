"""Judging a new engine against the current one."""
