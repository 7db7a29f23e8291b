"""Ranking metrics, and the baselines that a model is shown beside."""
