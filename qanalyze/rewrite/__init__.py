"""Graph changes: opset conversion, folding, inlining, matching, packed weights."""
