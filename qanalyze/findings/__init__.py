"""Naming the causes of a result's error, from its figures alone."""
