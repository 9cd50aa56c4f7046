"""Codecs for weights, gradients and activations. They know arrays, not graphs.

>>> import numpy as np
>>> decode(encode(np.array([0.5, -4.0, 0.25, 3.0]), "topk:ratio=0.5"))
array([ 0., -4.,  0.,  3.])
"""

from qanalyze.codecs import delta_text
from qanalyze.codecs.wire.records import decode, decode_all, describe, encode
from qanalyze.codecs.wire.stream import Stream

__all__ = ["Stream", "decode", "decode_all", "delta_text", "describe", "encode"]
