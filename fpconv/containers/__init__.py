"""One module per file format, behind the interface in `base`."""
