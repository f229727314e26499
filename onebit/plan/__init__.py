"""A plan's plain values, and the memory sums and the choice of GPUs that all kinds of engine share."""
