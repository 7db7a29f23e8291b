"""Benchmarks that run on any machine: `bipcl bench`."""
