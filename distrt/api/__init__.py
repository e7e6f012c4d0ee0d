"""What users call. Import these names from `distrt` itself."""
