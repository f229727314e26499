"""Gathering the facts, and making the plan of a model and of a server."""
