"""Entries in the desktop's menu."""
