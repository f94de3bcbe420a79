"""Opening the models that scvi-tools saved, without torch and without running their code."""
