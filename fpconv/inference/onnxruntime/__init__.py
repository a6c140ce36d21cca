"""Running ONNX models in onnxruntime."""
