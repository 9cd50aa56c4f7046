"""Running models. No other package opens an onnxruntime session.

There are two executors. `paired.py` runs the float model and its quantized versions side by side,
and shows their tensors to observers. `resuming.py` runs one model from any point in its graph. Both
cut a graph into segments, each of which is a session (`segment.py`). The float model is called the
reference here.

A model that may crash its runtime is run in a child process (`child.py`).
"""
