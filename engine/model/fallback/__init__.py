"""The fallback runner, which runs any causal model over the model's own cache."""
