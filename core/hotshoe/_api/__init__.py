"""The Python API: `LLM`, `AsyncLLM`, and the requests that their arguments become."""
