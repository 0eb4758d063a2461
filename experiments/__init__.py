"""Measurements of the product itself: studies over several runs, and benchmarks."""
