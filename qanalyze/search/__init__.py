"""Searches over precisions, codebooks, cuts and codecs."""
