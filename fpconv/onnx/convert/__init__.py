"""Deciding what changes type, and rewriting the graph to suit."""
