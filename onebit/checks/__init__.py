"""HTTP clients of any server: probes, benchmarks, verdicts and reports."""
