"""One module for each outside library. Only the users of that library import it."""
