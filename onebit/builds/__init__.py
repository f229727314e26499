"""Pins, sources, builds, the store of builds, and what a binary supports."""
