"""Measuring speed: `onebit bench`, `tune` and `qualify`."""
