"""Renderings of results: terminal, CSV, HTML and plots."""
