"""The last release beside this code."""
