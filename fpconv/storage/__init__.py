"""Bytes on disk: reading at offsets, JSON files, and outputs that appear whole or not at all."""
