"""Powers of two that move a model's activations into range and leave its function as it was.

Give each weight an unknown exponent. Every value in the model is then multiplied by 2 to some
linear expression of the unknowns, its *degree*. A walk over any kind of graph states what the
operators demand of the degrees in `Constraints`, and `solve` chooses the exponents.
"""
