"""`distrt doctor`: look at this machine and its cluster, and say what to mend."""
