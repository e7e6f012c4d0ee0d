"""Products with matrices that stay packed, or in half precision."""
