"""The pieces that `VAE` assembles into a `Model`. A variant of the model is a new one here."""
