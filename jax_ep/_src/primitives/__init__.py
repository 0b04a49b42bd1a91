"""The JAX primitives and their rules. Arrays here are two-dimensional, and checked already.

No primitive is bound to an empty array. Such a call's result follows from the shapes, which all
ranks share, and XLA's compiler can crash on an empty operand of a custom call (JAX 0.11.2, 0.12.1).
"""
