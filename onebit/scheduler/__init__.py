"""Who runs, when, and in which slot."""
