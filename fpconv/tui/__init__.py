"""The interactive converter."""
