"""Ways to make XLA's programs faster. `benchmarks/compiler.py` measures what each one gains."""
