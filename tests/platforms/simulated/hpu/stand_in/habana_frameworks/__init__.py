"""A strict stand-in for Intel's PyTorch bridge, on the simulated accelerator.

It has only the names and signatures that the real bridge is known to have, and raises on any use that is known to
fail there or that nobody has verified. Passing against it is not the same as running on a Gaudi.
"""
