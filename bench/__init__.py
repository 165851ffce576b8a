"""Benchmarks. `python -m bench` compares hearthd with its peers on a household's work."""
