"""These modules run a program over a whole dataset."""
