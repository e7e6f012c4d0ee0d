"""Branches and loops on any device: the programs that they hold run as kernels, in fixed memory."""
