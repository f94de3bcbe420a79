"""New cells on a trained model: which batch their counts show, and mapping new batches."""
