"""`onebit verify`: probes of any server, and the private server that they and the benchmarks run on."""
