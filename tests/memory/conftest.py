"""Models with a real-sized vocabulary, whose weights fill any budget that is near the smallest."""

import itertools
import re
import string

import pytest
import tiny
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from flashstream.checkpoint.convert import convert

VOCAB_SIZE = 151_936  # Qwen's


def make_large_tokenizer():
    """Every byte, runs of spaces, and then words of up to four letters."""
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = [("Ġ" * count, "Ġ" * count) for count in (1, 2, 4, 8)]
    words = (map("".join, itertools.product(string.ascii_lowercase, repeat=n)) for n in (2, 3, 4))
    for word in itertools.islice(itertools.chain(*words), VOCAB_SIZE - len(tokens) - len(merges)):
        merges.append((word[:-1], word[-1]))
    tokens += map("".join, merges)
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=tiny.TEMPLATE
    )


def save_checkpoint(directory, model_type, **settings):
    common = {
        "vocab_size": VOCAB_SIZE,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "max_position_embeddings": 262_144,
        "tie_word_embeddings": True,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
    }
    config = transformers.AutoConfig.for_model(model_type, **common | settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(directory, save_original_format=False)
    make_large_tokenizer().save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="session")
def drafted_store(tmp_path_factory):
    directory = tmp_path_factory.mktemp("drafted")
    shape = {"num_hidden_layers": 1, "intermediate_size": 64}
    target = save_checkpoint(directory / "model", "llama", hidden_size=448, **shape)
    draft = save_checkpoint(directory / "draft", "llama", hidden_size=32, **shape)
    convert(target, directory / "store", "none", draft=draft)
    return directory / "store"


@pytest.fixture(scope="session")
def many_experts_store(tmp_path_factory):
    directory = tmp_path_factory.mktemp("experts")
    shape = {"hidden_size": 32, "moe_intermediate_size": 32, "num_hidden_layers": 48}
    config = transformers.Qwen3MoeConfig(
        vocab_size=tiny.VOCAB_SIZE, num_experts=512, num_attention_heads=2, **shape
    )
    config.num_key_value_heads = 1
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    checkpoint = tiny.save_checkpoint(model, directory / "model", save_original_format=False)
    convert(str(checkpoint), directory / "store", "none")
    return directory / "store"


@pytest.fixture
def smallest_budget(run):
    def find_budget(*arguments):
        refusal = run(*arguments, "--memory", "1M")
        return int(re.search(r"smallest that works is (\d+)M", refusal.stderr)[1])

    return find_budget
