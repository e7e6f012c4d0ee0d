"""Values that ops are applied to, traced or eager, and their differentiation."""
