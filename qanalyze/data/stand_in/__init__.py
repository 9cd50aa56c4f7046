"""Samples that stand in for the user's data: pictures, text, and a decoder's own writing."""
