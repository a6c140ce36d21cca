"""ONNX models: analysis, rewriting and verification."""
