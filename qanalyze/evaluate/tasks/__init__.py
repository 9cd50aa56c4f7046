"""What a model's outputs are for. Each task is one record, in a file of its own: see `task.py`."""
