"""This machine: its GPUs, memory and ROCm, and the instances that run on it."""
