"""Plans as users see them: figures, tables and pictures."""
