"""What a model's outputs are for. Each task is a class in a file of its own: see `task.py`."""
