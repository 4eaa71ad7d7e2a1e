"""`flashstream relufy`: distil each layer's FFN in turn, and write a checkpoint.

Two streams of hidden states go through the layers: the original's, and the new model's. Each new
FFN is fitted to bring the second back to the first, so it also corrects earlier layers' errors.
"""

import json
import math
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from safetensors.torch import save_file
from torch import Tensor

from flashstream.calibration.corpus import HELD_OUT_TOKENS, build_corpus
from flashstream.calibration.journal import ResumeJournal
from flashstream.calibration.quality import QualityAccumulator
from flashstream.checkpoint.convert import convert
from flashstream.checkpoint.formats.files import INDEX, SMALL_FILES, list_unkeyed_files
from flashstream.checkpoint.formats.transformers_checkpoint import TransformersCheckpoint
from flashstream.checkpoint.resolve import open_checkpoint
from flashstream.checkpoint.source import compute_checkpoint_key
from flashstream.errors import CheckpointError, FlashStreamError
from flashstream.model import load
from flashstream.relufy import distil, sensitivity
from flashstream.relufy.layers import LayerwiseModel
from flashstream.relufy.text import MAX_BATCH_SEQUENCES, generate_training_text
from flashstream.systems import machine
from flashstream.utils.files import sync_file, write_durably
from flashstream.utils.progress import ProgressCallback, ignore_progress
from flashstream.utils.sizes import format_size

HAS_FFN_BIAS = {"llama": True, "granite": True, "mistral": False, "qwen2": False, "qwen3": False}
SEQUENCE_LENGTH = 256  # tokens in a sequence
SENSITIVITY_SEQUENCES = 24  # sequences for the layers' sensitivity
VALIDATION_SEQUENCES = 8  # sequences that are not fitted, on which each layer's density is measured
WORK_DIRECTORY = "relufy.unfinished"


@dataclass(frozen=True)
class RelufyOptions:
    sparsity: float
    steps: int  # for each layer
    tokens: int
    text: str | None = None


class RelufyJob:
    def __init__(
        self,
        source: TransformersCheckpoint,
        output_directory: Path,
        options: RelufyOptions,
        progress: ProgressCallback,
    ) -> None:
        self._source, self._output_directory, self._options = source, output_directory, options
        self._progress = progress
        self._work_directory = output_directory / WORK_DIRECTORY
        self._has_bias = HAS_FFN_BIAS[source.config["model_type"]]
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._layers = LayerwiseModel(source.path, source.tensors, device)
        self._journal = ResumeJournal(self._work_directory / "journal.json")
        self._key = compute_checkpoint_key(source.path, asdict(options))
        if self._journal.get("key", self._key) != self._key:
            raise FlashStreamError(
                f"{output_directory} holds an unfinished run with other files or options; "
                "repeat that command, or delete the directory"
            )

    def _generate_text(self) -> None:
        options, store = self._options, self._work_directory / "store"
        convert(str(self._source.path), store, progress=self._progress)
        budget = machine.get_default_budget() // 2
        with load(store, budget, draft=False, device="cpu", sequences=MAX_BATCH_SEQUENCES) as model:
            length = min(SEQUENCE_LENGTH, model.context)
            held_out_count = min(HELD_OUT_TOKENS, options.tokens)
            user_tokens = options.tokens // 2
            corpus = build_corpus(model.text, options.text, held_out_count, length, user_tokens)
            count = max(options.tokens // length, 1) + VALIDATION_SEQUENCES
            rows = generate_training_text(model, corpus, count, length, self._progress)
        self._journal.update(text=rows.tolist(), held_out=corpus.held_out)
        shutil.rmtree(store)

    def _map_tensor(self, name: str, count: int, dtype: torch.dtype) -> Tensor:
        """Map a file as [count, sequence, token, hidden], so only pages in use are resident."""
        shape = (count, *self._tokens.shape, self._layers.config.hidden_size)
        path = str(self._work_directory / name)
        mapped = torch.from_file(path, True, math.prod(shape), dtype=dtype)
        return mapped.view(shape)

    def _map_hidden_states(self, layer: int) -> Tensor:
        """Map the original and the new model's hidden states at the input of `layer`."""
        return self._map_tensor(f"states-{layer % 2}", 2, torch.float32)

    def _require_disk_space(self) -> None:
        """Check in advance: writing to a mapped file on a full disk raises SIGBUS."""
        hidden, layers = self._layers.config.hidden_size, self._layers.layer_count
        tokens = self._options.tokens + (VALIDATION_SEQUENCES + 48) * SEQUENCE_LENGTH
        sample_tokens = SENSITIVITY_SEQUENCES * SEQUENCE_LENGTH
        scratch = hidden * (28 * tokens + 4 * (layers + 1) * (sample_tokens + hidden))
        weights = sum(math.prod(tensor.shape) for tensor in self._source.tensors.by_name.values())
        required_bytes = scratch + weights * self._layers.stored_dtype.itemsize
        required_bytes -= sum(path.stat().st_size for path in self._output_directory.rglob("*"))
        if (available_bytes := shutil.disk_usage(self._output_directory).free) < required_bytes:
            raise FlashStreamError(
                f"{self._output_directory} needs {format_size(required_bytes)} more, and its disk "
                f"has {format_size(available_bytes)} free; "
                "lower --tokens, or choose another disk"
            )

    def _choose_density(self, layer: int) -> float:
        """Divide the remaining density among the remaining layers by their sparsity cost."""
        fractions = np.sqrt(np.array(self._journal["difficulties"][layer:]) + 1e-12)
        fractions = fractions.clip(fractions.mean() / 4, fractions.mean() * 2)
        total_density = (1 - self._options.sparsity) * self._layers.layer_count
        remaining_density = total_density - sum(self._journal["densities"])
        return float(np.clip(remaining_density * fractions[0] / fractions.sum(), 0.01, 0.9))

    def _distil_layer(self, index: int) -> None:
        layers, training_count = self._layers, len(self._journal["text"]) - VALIDATION_SEQUENCES
        before, after = self._map_hidden_states(index), self._map_hidden_states(index + 1)
        batches = [slice(row, row + 8) for row in range(0, len(self._tokens), 8)]
        pairs_name = f"pairs-{layers.compute_dtype.itemsize}"
        inputs, input_copy, targets = self._map_tensor(pairs_name, 3, layers.compute_dtype)
        with layers.load_layer(index) as layer:
            for rows in batches:
                with layers.autocast():
                    original = layers.run_layer(layer, before[0, rows].to(layers.device))
                    new, x = layers.run_attention(layer, before[1, rows].to(layers.device))
                after[0, rows], after[1, rows], inputs[rows] = original, new, x
                targets[rows] = (original - new) / layers.residual_scale
            tensors = dict(layer.state_dict())
        matrix = torch.from_numpy(np.load(self._work_directory / f"sensitivity-{index}.npy"))
        examples = distil.TrainingSet(
            inputs=input_copy.copy_(inputs)[:training_count].flatten(0, 1),
            targets=targets[:training_count].flatten(0, 1),
            weights=sensitivity.compute_token_weights(after[0, :training_count]).flatten(),
            sensitivity=matrix.to(layers.device),
        )
        initial_ffn, steps = distil.FfnWeights.from_state_dict(tensors), self._options.steps
        target_density = self._choose_density(index)
        ffn = distil.fit_ffn(initial_ffn, examples, target_density, steps, self._has_bias)
        firing = torch.empty(self._tokens.shape)
        for rows in batches:
            with layers.autocast():
                activations = ffn.compute_activations(inputs[rows].to(layers.device))
                ffn_output = ffn.project_down(activations).float().cpu()
                after[1, rows] += ffn_output * layers.residual_scale
            firing[rows] = (activations != 0).float().mean(-1)
        sync_file(self._work_directory / f"states-{(index + 1) % 2}")
        tensors |= ffn.to_state_dict(self._has_bias)
        named_tensors = {f"model.layers.{index}.{name}": tensor for name, tensor in tensors.items()}
        files = self._journal["files"] | self._write_shard(index + 1, named_tensors)
        fired = dict(self._journal.get("fired", dict.fromkeys(self._held_out, 0.0)))
        for kind, windows in self._held_out.items():
            fractions = torch.cat([firing[row, : len(tokens)] for row, tokens in windows])
            fired[kind] += float(fractions.mean()) / layers.layer_count
        density = float(firing[training_count : training_count + VALIDATION_SEQUENCES].mean())
        densities = [*self._journal["densities"], density]
        self._journal.update(densities=densities, fired=fired, files=files)

    def _write_shard(self, shard_index: int, tensors: dict[str, Tensor]) -> dict[str, str]:
        """Return each tensor's file name, for the checkpoint's index."""
        name = f"model-{shard_index + 1:05}-of-{self._layers.layer_count + 1:05}.safetensors"
        dtype = self._layers.stored_dtype
        saved = {key: tensor.to("cpu", dtype).contiguous() for key, tensor in tensors.items()}
        save_file(saved, self._output_directory / name, {"format": "pt"})
        sync_file(self._output_directory / name)
        return dict.fromkeys(saved, name)

    def _evaluate(self) -> dict[str, dict[str, Any]]:
        layers, metrics = self._layers, {}
        states = self._map_hidden_states(layers.layer_count)
        outer_weights = layers.load_outer_weights()
        for kind, windows in self._held_out.items():
            quality = QualityAccumulator()
            for row, tokens in windows:
                row_states = states[:, row, : len(tokens)].to(layers.device)
                logits = layers.compute_logits(outer_weights, row_states)
                original, new = logits.cpu().numpy()
                quality.add_logits(original, new, tokens[1:])
            sparsity = 1 - self._journal["fired"][kind]
            metrics[kind] = quality.compute_metrics() | {"sparsity": sparsity}
        return metrics

    def _write_metadata(self) -> None:
        """Write config.json last, so that an unfinished directory is not a valid checkpoint."""
        source = self._source.path
        small = [source / name for name in set(SMALL_FILES) - {"config.json", INDEX}]
        for path in filter(Path.exists, [*small, *list_unkeyed_files(source)]):
            copy = self._output_directory / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            write_durably(copy, path.read_bytes())
        index = {"metadata": {}, "weight_map": self._journal["files"]}
        settings = {**self._source.config, "hidden_act": "relu"}
        settings.pop("quantization_config", None)
        settings |= {"mlp_bias": True} if self._has_bias else {}
        for name, content in ((INDEX, index), ("config.json", settings)):
            write_durably(self._output_directory / name, json.dumps(content, indent=2).encode())

    def run(self) -> dict[str, dict[str, Any]]:
        layers, journal = self._layers, self._journal
        self._require_disk_space()
        if "text" not in journal:
            journal.update(key=self._key, densities=[])
            self._generate_text()
        rows, self._held_out = list(journal["text"]), dict[str, list[tuple[int, list[int]]]]()
        for kind, windows in journal["held_out"].items():
            self._held_out[kind] = list(enumerate(windows, len(rows)))
            rows += [window + [0] * (len(rows[0]) - len(window)) for window in windows]
        self._tokens = torch.tensor(rows)
        if "difficulties" not in journal:
            density = 1 - self._options.sparsity
            sequences = self._tokens[: min(len(journal["text"]), SENSITIVITY_SEQUENCES)]
            costs = sensitivity.measure_sensitivity(
                layers, sequences, density, self._work_directory, self._progress
            )
            outer_weights, streams = layers.load_outer_weights(), self._map_hidden_states(0)
            for row, tokens in enumerate(self._tokens):
                streams[:, row] = layers.embed(outer_weights, tokens)
            files = self._write_shard(0, outer_weights)
            del outer_weights, streams
            for path in (self._work_directory / "states-0", *self._work_directory.glob("*.npy")):
                sync_file(path)
            journal.update(difficulties=costs, files=files)
        for index in range(len(journal["densities"]), layers.layer_count):
            self._progress("Distilling", index, layers.layer_count)
            self._distil_layer(index)
        metrics = self._evaluate()
        self._write_metadata()
        return metrics


def relufy(
    model: str,
    output_directory: Path,
    options: RelufyOptions,
    progress: ProgressCallback = ignore_progress,
) -> dict[str, dict[str, Any]]:
    """Return the quality and the sparsity on each kind of held-out text."""
    if not 0 < options.sparsity < 1:
        raise FlashStreamError(f"sparsity must be between 0 and 1, not {options.sparsity}")
    source = open_checkpoint(model)
    architecture = source.family.architecture
    if not isinstance(source, TransformersCheckpoint):
        raise CheckpointError(f"{model} is a GGUF file; relufy takes a checkpoint directory")
    if source.config["model_type"] not in HAS_FFN_BIAS:
        raise CheckpointError(
            f"relufy takes these model types: {', '.join(HAS_FFN_BIAS)}; "
            f"{model} is {architecture.family}"
        )
    if (activation := architecture.dense_ffns[0].activation) != "silu":
        raise CheckpointError(f"{model} has {activation} gates; relufy converts SiLU")
    work_directory = output_directory / WORK_DIRECTORY
    if any(output_directory.glob("*")) and not work_directory.exists():
        raise FlashStreamError(f"{output_directory} is not empty; choose another directory")
    work_directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(work_directory / "lock", blocking=False):
            metrics = RelufyJob(source, output_directory, options, progress).run()
    except Timeout:
        raise FlashStreamError(f"another process is writing to {output_directory}") from None
    shutil.rmtree(work_directory)
    return metrics
