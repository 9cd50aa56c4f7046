"""How the weights and activations of a model are distributed."""
