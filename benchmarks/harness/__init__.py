"""Data access, result caching, measurement and table output for all benchmarks."""
