"""Models and checkpoints on disk. Only this package knows the earlier formats."""
