"""Arrays as self-describing bytes: the record format, and one row of a table for each codec."""
