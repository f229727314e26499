"""A plan: the plain values that every kind of engine gives, and that the runtime and the gateway read."""
