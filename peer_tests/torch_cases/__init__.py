"""Modules to import, and how their results are held against torch."""
