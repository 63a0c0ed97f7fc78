"""The backend for servers that take and return token ids: vLLM, SGLang and llama.cpp.

The server stands in for the step loop behind the engine's own front end. Start reading at backend.py. A job (job.py)
has choices (choice.py), and each choice is generated in one or more segments, which are one request each (call.py).
"""
