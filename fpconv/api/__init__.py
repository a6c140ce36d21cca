"""The public functions. Their keywords are the flags of the commands."""
