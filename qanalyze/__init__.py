"""Find, explain and repair quantization error in ONNX models."""
