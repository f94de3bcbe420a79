"""Ways to make XLA's programs faster, kept out of the mathematics."""
