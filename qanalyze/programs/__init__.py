"""Running the user's own program, to record what it feeds its models or to swap the models."""
