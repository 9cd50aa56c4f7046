"""The two executors. No other package opens an onnxruntime session."""
