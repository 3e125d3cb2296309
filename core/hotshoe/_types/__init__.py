"""The options, prompts, outputs and errors of the API. Nothing here imports torch."""
