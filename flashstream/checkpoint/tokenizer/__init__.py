"""Convert a checkpoint's tokenizer, chat templates and generation defaults."""
