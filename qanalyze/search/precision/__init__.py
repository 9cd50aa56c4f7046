"""The cheapest mix of precisions that meets a target."""
