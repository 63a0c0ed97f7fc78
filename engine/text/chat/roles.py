"""The roles of messages, and the other names that datasets and APIs give them."""

_SYNONYMS = {
    "system": ("developer",),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bot", "chatbot", "model", "ai"),
    "tool": ("function", "observation", "ipython", "function_response", "tool_response", "tool_result"),
}
_STANDARD_ROLES = {name: role for role, synonyms in _SYNONYMS.items() for name in (role, *synonyms)}


def standard_role(role: str) -> str:
    """The usual name of a role, such as `user` for `Human`. A role that has no usual name keeps its own."""
    return _STANDARD_ROLES.get(role.strip().lower(), role)
