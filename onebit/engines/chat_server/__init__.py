"""What the kinds share whose engines speak OpenAI's chat route on a TCP port, and say little else."""
