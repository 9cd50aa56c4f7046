"""Graph changes: opset conversion, folding, inlining, cuts and packed weights."""
