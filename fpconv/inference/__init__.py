"""Running torch models: finding and loading them, sample inputs, and what a run shows."""
