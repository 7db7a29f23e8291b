"""RecTools' models as they come, in plain torch, and on our ops."""
