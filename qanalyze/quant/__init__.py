"""Number formats, schemes, calibrators, recipes and the quantizing rewrite."""
