"""Constrained decoding: grammars for JSON answers and tool calls, and their token masks."""
