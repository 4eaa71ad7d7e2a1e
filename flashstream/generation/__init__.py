"""From prompts to tokens: scheduling, prefix caching, sampling and speculative decoding."""
