"""Lucebox, a server that keeps concurrent requests in DFlash2 speculation."""
