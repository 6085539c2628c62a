"""What runs every loader: position, workers, collation and checkpoints. It knows nothing of storage, and is private."""
