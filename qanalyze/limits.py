"""The largest inputs that qanalyze accepts. Larger ones are refused before memory is allocated."""

MAX_MODEL_BYTES = 2**31 - 1
"""One .onnx file: protobuf's own limit. External data is not counted."""

MAX_TENSOR_BYTES = 2**34
"""One tensor, decoded: 16 GiB."""

MAX_RANK = 32
"""Dimensions of one tensor."""

MAX_NESTING = 24
"""Subgraphs within subgraphs."""

MAX_JSON_BYTES = 2**30
"""A recipe, a saved result or a match file."""
