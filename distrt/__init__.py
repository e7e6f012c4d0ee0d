"""A pipeline runtime for tensor programs."""
