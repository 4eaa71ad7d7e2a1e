"""Tiny random checkpoints, with weights large enough that a wrong step changes the logits."""

import functools
import tempfile
from copy import deepcopy
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from tiny_configs import COMMON, MODELS, MULTIMODAL_SETTINGS, VOCAB_SIZE
from tiny_configs import NEWER_MODELS as NEWER_MODELS
from tokenizers import ByteLevelBPETokenizer, processors

import flashstream
from flashstream import assembly
from flashstream.planning import neuron_selection, planner, ram, requirements
from flashstream.planning.expert_skipping import SkipRule
from flashstream.planning.options import PlanOptions
from flashstream.planning.ram import compute_min_ram
from flashstream.planning.stored_model import StoredModel
from flashstream.systems.hardware import DiskProfile

SLOW_DISK, FAST_DISK = DiskProfile(1e6, 3e-3), DiskProfile(1e12, 1e-5)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def make_tokenizer():
    trained = ByteLevelBPETokenizer()
    text = ["the quick brown fox jumps over the lazy dog, and then the user asks the assistant"] * 3
    trained.train_from_iterator(
        text, VOCAB_SIZE, special_tokens=["<s>", "</s>"], show_progress=False
    )
    trained.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


@functools.cache
def _get_tokenizer_files():
    with tempfile.TemporaryDirectory() as directory:
        make_tokenizer().save_pretrained(directory)
        return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def make_config(name, **changes):
    model_type, settings = MODELS[name]
    settings = deepcopy({**COMMON, **settings, **changes})
    if model_type in MULTIMODAL_SETTINGS:
        settings = {"text_config": settings, **deepcopy(MULTIMODAL_SETTINGS[model_type])}
    return transformers.AutoConfig.for_model(model_type, **settings)


def get_auto_class(config):
    is_multimodal = config.model_type in MULTIMODAL_SETTINGS
    return (
        transformers.AutoModelForImageTextToText
        if is_multimodal
        else transformers.AutoModelForCausalLM
    )


def make_model(name, seed=0, **changes):
    config = make_config(name, **changes)
    torch.manual_seed(seed)
    model = get_auto_class(config).from_config(config).eval()
    return randomize_weights(model)


def randomize_weights(model):
    config = model.config
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if key.endswith("gate_up_proj_bias"):
                weight.normal_(0, 4)  # so that gpt-oss's clamps take effect
            elif key.endswith("A_log"):
                weight.normal_(-2, 1)  # so that the recurrent state decays slowly
            elif weight.ndim > 1:
                input_size = weight.shape[0 if "transformer.h" in key else -1]
                weight.normal_(0, 1.3 * input_size**-0.5)
            else:
                has_offset = "norm" in key and not weight.any()
                weight.normal_(0.0 if "bias" in key or has_offset else 1.0, 0.3)
            if config.model_type == "gpt_oss" and key.endswith("down_proj"):
                weight *= 0.1
        for key, buffer in model.named_buffers():
            if key.endswith(("e_score_correction_bias", "expert_bias")):
                buffer.normal_(0, 0.1)
            elif key.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
            elif key.endswith("tid2eid"):
                ranked = torch.rand(len(buffer), config.n_routed_experts).argsort()
                buffer.copy_(ranked[:, : buffer.shape[1]])
    return model


def save_checkpoint(model, directory, **options):
    model.save_pretrained(directory, **options)
    for name, data in _get_tokenizer_files().items():
        Path(directory, name).write_bytes(data)
    return directory


def load_reference(directory):
    model_class = get_auto_class(transformers.AutoConfig.from_pretrained(directory))
    return model_class.from_pretrained(directory, dtype=torch.float32)


def compute_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def compute_reference_logits(directory, tokens):
    return compute_logits(load_reference(directory), tokens)


def compute_mean_kl(reference, logits):
    p, q = (torch.tensor(rows).double().log_softmax(-1) for rows in (reference, logits))
    return float((p.exp() * (p - q)).sum(-1).mean())


def compute_median_kl(reference, logits):
    """Take the median over tokens, as a float16 KV cache changes a few near-tied top-k choices."""
    return np.median([compute_mean_kl(*pair) for pair in zip(reference, logits, strict=True)])


def make_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(2, VOCAB_SIZE, count).tolist()


def load_streamed(store, resident_fraction=0.0, context=96, threads=2, **options):
    """Load `store` with the minimum budget plus `resident_fraction` of its weights."""
    with (
        mock.patch.multiple(requirements, COMPILER_BYTES=0, TOKENIZER_PEAK=0),
        # The headroom for reservations would hold a whole tiny model, so keep weights out of it.
        mock.patch.object(ram, "HEADROOM_BYTES", 1 << 30),
    ):
        model, plan_options = StoredModel.open(store), PlanOptions(0, threads)
        required = requirements.compute_requirements(model, plan_options, assembly.CPU_ONLY)
        budget = compute_min_ram(required, context) + int(resident_fraction * model.weights.nbytes)
        return flashstream.load(store, budget, context=context, threads=threads, **options)


def patch_disk_profile(profile):
    return mock.patch.object(assembly, "measure_disk_profile", lambda kernels, shards: profile)


def load_with_predictors(store, hot_count, slot_count, load=None, **options):
    """Load `store` with the first predictor of each layer but layer 0, regardless of its cost."""

    def choose_layers(ffns, predictors, **_):
        return {
            layer: neuron_selection.NeuronChoice(candidates[0], hot_count, 4, slot_count)
            for layer, candidates in enumerate(predictors)
            if layer and candidates
        }

    with (
        patch_disk_profile(SLOW_DISK),
        mock.patch.object(neuron_selection, "choose_sparse_layers", choose_layers),
        mock.patch.object(planner, "compute_weight_capacity", lambda *_: 0),
    ):
        return (load or load_streamed)(store, 3, context=192, **options)


def force_expert_skipping(model):
    """Route as if only the even experts were cached, regardless of the cache's state."""
    decoder, routed = model.decoder, model.decoder.architecture.routed_ffns
    experts = next(iter(routed.values())).router.expert_count
    cached, rule = np.arange(experts) % 2 == 0, SkipRule(0.3, np.linspace(0.2, 0.6, experts))
    decoder.weights.experts.get_cached_mask = lambda layer: cached
    for layer in routed:
        decoder.ffns[layer].router.skip_rule = rule
    decoder._graphs.clear()
    return cached, rule
