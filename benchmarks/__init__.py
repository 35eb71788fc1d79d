"""Timings beside the peers. `python -m benchmarks [name ...]` prints Markdown tables."""
