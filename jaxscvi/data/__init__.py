"""From an AnnData to checked, encoded arrays."""
