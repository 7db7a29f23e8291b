"""From files to sequences, splits and the item graph."""
