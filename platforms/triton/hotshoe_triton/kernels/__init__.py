"""Device code only. Arithmetic is float32, apart from the operands of products.

An integer that changes from step to step is listed in `do_not_specialize`, or Triton would compile again whenever
it became 1 or a multiple of 16. Offsets that grow with tokens or slots are int64.
"""
