"""Fast forms of the ops, for each kind of device."""
