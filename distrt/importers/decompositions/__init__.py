"""Rarer operators, composed from the op set, for every format's converters."""
