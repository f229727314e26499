"""Base classes for the kinds whose engines offer OpenAI's chat route on a TCP port. It is no kind itself."""
