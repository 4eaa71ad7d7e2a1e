"""The metrics of one generation."""

from dataclasses import dataclass


@dataclass
class GenerationStats:
    prompt_tokens: int = 0
    reused_tokens: int = 0  # prompt tokens found in the prefix cache
    new_tokens: int = 0
    prefill_s: float = 0.0  # up to the first generated token
    decode_s: float = 0.0  # for the later tokens
    read_bytes: int = 0
    decode_passes: int = 0
    decode_read_bytes: int = 0
    decode_used_bytes: int = 0
    decode_missed_bytes: int = 0

    @property
    def prefill_tok_s(self) -> float:
        return (self.prompt_tokens - self.reused_tokens) / self.prefill_s if self.prefill_s else 0.0

    @property
    def decode_tok_s(self) -> float:
        return (self.new_tokens - 1) / self.decode_s if self.decode_s else 0.0

    @property
    def read_bytes_per_token(self) -> float:
        return self.decode_read_bytes / max(self.new_tokens - 1, 1)

    @property
    def hit_rate(self) -> float:
        """The fraction of the weight bytes used by decode passes that were already in RAM."""
        return max(0.0, 1 - self.decode_missed_bytes / max(self.decode_used_bytes, 1))
