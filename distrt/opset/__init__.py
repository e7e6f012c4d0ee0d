"""The ops: one class each, holding its type, value, gradient and split rules."""
