"""Finding the sparse matrix of a linear function, such as a JVP, from its program.

`tape` flattens the program. `matrices` runs the tape on sparse matrices, with the
`rules` for each primitive, which gives the pattern. `colouring` then finds the values
with a few calls of the function.
"""
