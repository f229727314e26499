"""Finding what an earlier onebit left running or installed, and bringing it up to this one."""
