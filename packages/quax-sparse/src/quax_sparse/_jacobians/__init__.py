"""Finding the sparse matrix of a linear function, such as a JVP, from its program.

`tape` flattens the program. `matrices` runs the tape on sparse matrices, with the
`rules` for each primitive, which gives the pattern. `colouring` then finds the values
with a few calls of the function.

A pattern is *widened* where it has to hold for indices that are not known, or for a
primitive with no rule. It is then still right, but may have far too many entries.
"""
