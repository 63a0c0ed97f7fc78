"""The backend for any server with the API of OpenAI, which renders and tokenises prompts itself."""
