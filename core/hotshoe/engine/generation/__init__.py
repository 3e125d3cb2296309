"""The generation task: from a prompt to sequences, steps and text."""
