"""Running models to measure them, and tightening a plan until it meets the tolerance."""
