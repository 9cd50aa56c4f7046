"""Running the user's own program: recording what it feeds its models, and swapping those."""
