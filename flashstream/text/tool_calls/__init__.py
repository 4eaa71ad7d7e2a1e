"""Parse and format tool calls in each model family's syntax."""
