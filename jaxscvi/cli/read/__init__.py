"""From the files that people have to counts with names."""
