"""Whole tasks, from a path to a report: what the commands and their Python twins call."""
