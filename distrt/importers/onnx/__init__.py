"""ONNX files: a reader, and a table of what their operators mean."""
