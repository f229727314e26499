"""GGUF headers, the model library and downloads."""
