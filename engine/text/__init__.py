"""Text in and text out: all that happens around the step loop."""
