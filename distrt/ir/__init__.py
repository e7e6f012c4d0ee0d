"""Typed, immutable programs, and the contract that every op fulfils."""
