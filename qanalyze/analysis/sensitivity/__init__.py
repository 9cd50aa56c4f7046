"""`sensitivity`, and the bench on which it and `tune` try variants of a model."""
