"""A training run: its plan, its minibatches, its devices, its loop and its checkpoints."""
