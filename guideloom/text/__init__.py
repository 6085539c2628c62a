"""Tokenizers, and batches straight from text."""
