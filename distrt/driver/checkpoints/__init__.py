"""Saving a run, and taking it up again on any cut."""
