"""What `convert` reads, each source as a `ChunkSource`, and the export to Megatron."""
