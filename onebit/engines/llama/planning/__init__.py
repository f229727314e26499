"""From settings and facts to a command line. No I/O."""
