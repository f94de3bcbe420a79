"""Ways to make XLA's programs faster, kept out of the mathematics.

Each function is named for what it computes. `benchmarks/compiler.py` measures what each one gains.
"""
