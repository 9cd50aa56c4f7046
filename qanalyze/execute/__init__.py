"""onnxruntime sessions, segments and the paired executor."""
