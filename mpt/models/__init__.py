"""Built-in, users' and Hugging Face models, and their losses."""
