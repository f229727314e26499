"""onebit's own benchmarks. docs/performance.md gives the method and the figures."""
