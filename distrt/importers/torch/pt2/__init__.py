"""`.pt2` files, which `torch.export.save` writes, read as data."""
