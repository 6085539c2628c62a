"""The jobs that make a dataset: `build`, `write` and `convert`."""
