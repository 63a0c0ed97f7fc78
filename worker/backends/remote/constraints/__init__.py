"""What both backends need for constraints, which the server enforces: writing them for it, and checking its answers."""
