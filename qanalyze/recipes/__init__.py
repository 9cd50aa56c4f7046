"""Number formats, schemes and recipes, as frozen records."""
