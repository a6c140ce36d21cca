"""Finding the shifts of a torch model from the operators that it runs.

`record` runs the model and writes a `tape`. `constrain` reads the tape by the `rules`, and
`search` solves the result. No part of this knows an architecture.
"""
