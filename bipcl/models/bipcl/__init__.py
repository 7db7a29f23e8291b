"""BIPCL: the model, its settings, and the plain form that tests hold it to."""
