"""Telling `"12"` from `12` in YAML, where every scalar is read as text."""


class Quoted(str):
    """A scalar that was typed in quotes or as a block, and so is text whatever it looks like."""

    __slots__ = ()
