"""What is held out, the metrics, and their tables and report."""
