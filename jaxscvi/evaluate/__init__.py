"""Running a trained model over many cells."""
