"""Let two models talk to each other.

Each model has a session, which keeps its KV cache between turns. A turn therefore computes only the other model's
latest message, and not the whole conversation.

Usage: python examples/dialogue.py [MODEL [OTHER_MODEL]]

If you name two different models, each needs a GPU of its own, or they must both run on the CPU.
"""

import sys

from producer import Client

DEFAULT_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
OPENING_QUESTION = "Which river would you like to sail down, and why?"
SPEAKING_ORDER = ["A", "B", "A", "B"]

models = sys.argv[1:] or DEFAULT_MODELS
first_model = models[0]
second_model = models[-1]  # If only one model is named, it talks to itself.

with Client.local(first_model) as first_client, Client.local(second_model) as second_client:
    sessions = {"A": first_client.session(max_tokens=32), "B": second_client.session(max_tokens=32)}
    message = OPENING_QUESTION
    for speaker in SPEAKING_ORDER:
        result = sessions[speaker].generate([{"role": "user", "content": message}])
        message = result.text
        print(f"{speaker} ({result.usage.cached_tokens} tokens cached): {message!r}")
