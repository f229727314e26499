"""Set-up for `make run` and the tests, and benchmarks. Not part of the installed package."""
