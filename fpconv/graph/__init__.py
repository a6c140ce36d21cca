"""Reading and editing ONNX graphs, and moving their weights."""
