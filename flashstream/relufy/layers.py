"""A checkpoint in transformers, with the weights of only one part in memory at a time."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

from flashstream.checkpoint.formats.tensor_index import TensorIndex


class InputRecorder(nn.Module):
    """Replaces an FFN: records its input and returns zeros."""

    def forward(self, x: Tensor) -> Tensor:
        self.input = x
        return torch.zeros_like(x)


class LayerwiseModel:
    def __init__(self, directory: Path, tensors: TensorIndex, device: torch.device) -> None:
        self.config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
        with torch.device("meta"):
            self._model = transformers.AutoModelForCausalLM.from_config(
                copy.deepcopy(self.config), attn_implementation="sdpa", dtype=torch.float32
            ).eval()
        self._rotary = type(self._model.model.rotary_emb)(self.config).to(device)
        self._tensors, self.device = tensors, device
        self.layer_count = self.config.num_hidden_layers
        self.residual_scale = getattr(self.config, "residual_multiplier", 1.0)
        self.stored_dtype = self.config.dtype or torch.bfloat16
        if device.type == "cuda":
            has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
        self.compute_dtype = torch.bfloat16 if has_bfloat16 else torch.float32

    def autocast(self) -> torch.autocast:
        """Run matmuls in bfloat16 if the hardware supports it."""
        is_enabled = self.compute_dtype == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16, is_enabled)

    def load_weight(self, name: str, *shape: int) -> Tensor:
        values = self._tensors.get(name, *shape).read()
        return torch.from_numpy(values).reshape(shape).to(self.device)

    @contextmanager
    def load_layer(self, index: int) -> Iterator[nn.Module]:
        layer = self._model.model.layers[index]
        weights = {
            name: self.load_weight(f"layers.{index}.{name}", *meta.shape)
            for name, meta in layer.state_dict().items()
        }
        layer.load_state_dict(weights, assign=True)
        try:
            yield layer.requires_grad_(False)
        finally:
            layer.to("meta")

    def run_layer(self, layer: nn.Module, states: Tensor) -> Tensor:
        positions = torch.arange(states.shape[1], device=self.device)[None]
        return layer(states, position_embeddings=self._rotary(states, positions))

    def run_attention(self, layer: nn.Module, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the hidden state after attention, and the FFN's input."""
        ffn, layer.mlp = layer.mlp, (recorder := InputRecorder())
        try:
            return self.run_layer(layer, states), recorder.input
        finally:
            layer.mlp = ffn

    def load_outer_weights(self) -> dict[str, Tensor]:
        """Return the weights outside the layers, by checkpoint name."""
        config = self.config
        shapes = {"model.embed_tokens.weight": (config.vocab_size, config.hidden_size)}
        if not config.tie_word_embeddings:
            shapes["lm_head.weight"] = (config.vocab_size, config.hidden_size)
        outer_weights = {
            name: self.load_weight(name.removeprefix("model."), *s) for name, s in shapes.items()
        }
        norm_weight = self.load_weight("norm.weight", config.hidden_size)
        return outer_weights | {"model.norm.weight": norm_weight}

    def embed(self, outer_weights: dict[str, Tensor], tokens: Tensor) -> Tensor:
        scale = getattr(self.config, "embedding_multiplier", 1.0)
        return outer_weights["model.embed_tokens.weight"][tokens.to(self.device)] * scale

    def compute_logits(self, outer_weights: dict[str, Tensor], states: Tensor) -> Tensor:
        config = self.config
        norm_weight = outer_weights["model.norm.weight"]
        normed = torch.rms_norm(states, [config.hidden_size], norm_weight, config.rms_norm_eps)
        head = outer_weights.get("lm_head.weight", outer_weights["model.embed_tokens.weight"])
        return normed @ head.T / getattr(config, "logits_scaling", 1.0)
