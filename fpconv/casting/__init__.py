"""`fpconv cast`. `run.py` has its steps in order, and `plan.py` the records that they share."""
