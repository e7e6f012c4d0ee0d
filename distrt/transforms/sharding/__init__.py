"""Divide a program among the shards of a stage: its weights, and the work on them."""
