"""Plan, run and publish: the one way that tensors go through."""
