"""One file for each thing that `onebit verify` checks. `verify/suite.py` runs them in order."""
