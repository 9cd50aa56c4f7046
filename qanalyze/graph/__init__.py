"""Loading and saving models, the operator table, weights and names."""
