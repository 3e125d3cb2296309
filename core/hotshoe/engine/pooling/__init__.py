"""The pooling tasks: embeddings, classes and scores."""
