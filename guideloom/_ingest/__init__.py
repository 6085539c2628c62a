"""Users' files as records (`files`), and text as tokens (`tokenizers`)."""
