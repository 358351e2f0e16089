"""Layer fusion and ONNX export."""
