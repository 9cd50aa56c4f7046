"""A model's folder as its publisher lays it out: the models in it, and their configuration."""
