"""`convert`: any source becomes a `Source` of chunks, and a writer for each target format takes those."""
