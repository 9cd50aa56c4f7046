"""Compressing to a file size or an output quality: bits go where they matter most."""
