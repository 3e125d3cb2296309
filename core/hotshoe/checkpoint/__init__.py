"""Reading a model's files. Private."""
