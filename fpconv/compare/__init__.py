"""`fpconv diff`: the values of two sources, compared whatever their containers and formats."""
