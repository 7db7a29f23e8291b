"""Ranking, and models on disk."""
