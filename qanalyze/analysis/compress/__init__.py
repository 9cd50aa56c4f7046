"""How small can the weights get? `compress_weights` and `decompress`."""
