"""Any server with OpenAI's chat route, started from a command line that the user gave."""
