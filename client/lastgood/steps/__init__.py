"""Turns intercepted calls into steps. The hook and the replay both stand on it, so they agree on what a step is."""
