"""Benchmarks. Each area is a module with `run(device)`, which checks results, times them and yields Results."""
