"""Batches, the optimiser step and the loop round it."""
