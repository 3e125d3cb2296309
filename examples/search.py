"""Shortlist documents by their embeddings, then rerank the shortlist with a cross-encoder."""

import numpy as np

from hotshoe import LLM

query = "How many people live in Berlin?"
documents = [
    "Berlin is well known for its museums.",
    "Bread rises because yeast makes carbon dioxide.",
    "Berlin has about 3.7 million inhabitants.",
]

embedder = LLM("sentence-transformers/all-MiniLM-L6-v2")
vectors = np.array([result.outputs.embedding for result in embedder.embed([query, *documents])])
shortlist = [documents[index] for index in np.argsort(vectors[1:] @ vectors[0])[-2:]]

scores = [result.outputs.score for result in LLM("cross-encoder/ms-marco-MiniLM-L6-v2").score(query, shortlist)]
for score, document in sorted(zip(scores, shortlist, strict=True), reverse=True):
    print(f"{score:6.2f}  {document}")
