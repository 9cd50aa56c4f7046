"""The float model with its data and runtime, and what is kept between calls."""
