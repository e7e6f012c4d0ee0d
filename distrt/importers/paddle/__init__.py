"""Paddle's saved models, read without Paddle."""
