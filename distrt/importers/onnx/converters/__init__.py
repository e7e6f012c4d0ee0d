"""The rows of the ONNX table. What was an attribute and became an input keeps one name."""
