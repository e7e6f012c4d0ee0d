"""Holds the variables and follows instruction lists."""
