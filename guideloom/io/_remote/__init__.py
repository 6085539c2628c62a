"""Talking to stores through fsspec. Importing this is slow, so it waits until a URL is used."""
