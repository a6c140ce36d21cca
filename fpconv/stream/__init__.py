"""The one pass over tensors' values, with its threads and progress."""
