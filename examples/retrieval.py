"""Finds the passages nearest to a question, and then reranks them. First start the server:

flambeau serve sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2
"""

import numpy as np
import openai

client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="unused")
question = "Which river flows through the capital of France?"
passages = [
    "Paris is the capital of France.",
    "The Seine runs through Paris on its way to the sea.",
    "The Thames flows through London.",
    "Bananas are rich in potassium.",
]

made = client.embeddings.create(model="all-MiniLM-L6-v2", input=[question, *passages])
vectors = np.array([each.embedding for each in made.data])
nearest = [passages[i] for i in np.argsort(-vectors[1:] @ vectors[0])[:3]]

request = {"model": "ms-marco-MiniLM-L6-v2", "query": question, "documents": nearest}
for result in client.post("/rerank", body=request, cast_to=object)["results"]:
    print(f"{result['relevance_score']:6.2f}  {nearest[result['index']]}")
