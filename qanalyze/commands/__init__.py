"""One module for each verb, and the `Analyzer` that offers them all."""
