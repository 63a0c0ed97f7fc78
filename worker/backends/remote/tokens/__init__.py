"""The backend for servers that take and return token ids: vLLM, SGLang and llama.cpp."""
