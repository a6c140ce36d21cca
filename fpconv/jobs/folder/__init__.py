"""Casting a folder into a folder: shard by shard, resumably, here or on a cluster."""
