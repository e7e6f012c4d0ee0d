"""Decides, before a step runs, which worker does what and in which order."""
