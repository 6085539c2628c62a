"""The jobs that mark documents in a column: `dedup` and `overlap`."""
