"""Users' files: `text` reads text, `records` reads tables and JSON, and `tokens` reads ids. None imports JAX."""
