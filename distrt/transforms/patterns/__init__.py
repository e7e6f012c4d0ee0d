"""Passes that find a layer in the formula that an exporter wrote for it."""
