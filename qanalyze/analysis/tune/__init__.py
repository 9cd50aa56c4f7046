"""`tune`: the cheapest precision mix that meets a target."""
