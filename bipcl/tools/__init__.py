"""Benchmarks, the doctor, sweeps and pictures."""
