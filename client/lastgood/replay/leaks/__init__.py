"""Finds the variable and the line by which a script keeps more memory in each step."""
