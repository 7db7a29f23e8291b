"""The papers' studies: sweeps, ablations and pictures of what a model has learnt."""
