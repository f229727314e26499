"""Ollama's API. A request is put into the form of one of the engine's own, and then goes the way of any other."""
