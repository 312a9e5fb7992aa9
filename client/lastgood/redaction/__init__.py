"""Keeps tokens and passwords out of what lastgood stores and shows.

Variables are kept by an allow-list, and source files stay on the node. Commands, logs and names have to be shown, so
for them there are patterns: `names` for what a secret is called, `shapes` for what one looks like.
"""
