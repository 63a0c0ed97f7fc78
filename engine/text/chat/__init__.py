"""Turns messages into a prompt, and makes sure that what the user sent reaches the model as it was meant."""
