"""Validation of OpenAI-style requests. It imports pydantic, so `chat` loads it only on demand."""
