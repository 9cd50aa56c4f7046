"""Speed, memory and quality on real models. Run one with `python -m benchmarks.<name>`."""
