"""Tokenization, chat templates, and reply parsing."""
