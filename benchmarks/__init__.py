"""Speed, memory and quality on real models. `python -m benchmarks` writes them into the manual."""
