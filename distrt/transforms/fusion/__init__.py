"""Passes that join operations, so that memory is read fewer times."""
