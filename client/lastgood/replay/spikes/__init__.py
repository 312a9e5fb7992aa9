"""Finds out whether the data or the weights made a loss rise."""
