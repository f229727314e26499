"""Starting a coding agent against a running server."""
