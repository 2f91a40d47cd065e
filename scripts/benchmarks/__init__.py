"""Ours, each peer and the hardware floor, from one run. docs/benchmarks.md has the method and the figures."""
