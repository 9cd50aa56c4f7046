"""The samples that suffer most, and with `--show-samples` both models' answers to them."""
