"""Inputs for a model: the built-in ones, or the user's."""
