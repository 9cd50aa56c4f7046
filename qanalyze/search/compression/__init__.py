"""Choosing a codebook for each weight, by a rule or within a budget."""
