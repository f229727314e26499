"""Use cases: gather facts, resolve `auto` and wire the parts together."""
