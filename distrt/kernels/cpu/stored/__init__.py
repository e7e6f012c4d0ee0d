"""Products with matrices that are read in their stored form, in one order of sums."""
