"""The OpenAI-compatible server. Its routes are public; this package is not."""
