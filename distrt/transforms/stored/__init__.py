"""Passes for weights that stay in a small form: packed, or in half precision."""
