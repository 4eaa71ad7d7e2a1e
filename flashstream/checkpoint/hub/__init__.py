"""Convert a checkpoint while it streams from Hugging Face, without keeping the download."""
