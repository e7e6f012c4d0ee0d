"""Holds each export against the module itself on a small probe, and refuses one that differs."""
