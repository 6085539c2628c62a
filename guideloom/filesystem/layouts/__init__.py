"""Other tools' files. Each layout is a module whose `table(probe, paths, dtype)` describes them as a `ShardTable`.

Nothing here is imported until a path turns out not to hold our own format.
"""
