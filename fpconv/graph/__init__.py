"""Reading and editing graphs, and moving their weights."""
