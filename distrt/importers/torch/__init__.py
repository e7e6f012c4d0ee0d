"""Reading what `torch.export` makes of a module. Only the driver imports torch."""
