"""Run llama.cpp's converter once for each line of stdin, which is a JSON list of its arguments.

Each reply is a line of JSON: null, or a traceback. The converter needs its own version of the gguf
package, so it cannot share a process with the product.
"""

import json
import logging
import sys
import traceback
from contextlib import redirect_stdout
from unittest import mock

sys.path.insert(0, sys.argv[1])

import convert_hf_to_gguf
import gguf
import transformers
from conversion import ModelBase, TextModel, get_model_class


def get_tiny_model_class(*arguments, **options):
    """Return a new subclass each time, as the converter stores options on the class."""
    base = get_model_class(*arguments, **options)
    attributes = {"model_arch": base.model_arch, "set_vocab": TextModel._set_vocab_gpt2}
    return type(base.__name__, (base,), attributes)


def read_config(directory, *_, **__):
    """Bypass transformers, whose latest release renames values that the converter looks for."""
    return json.loads((directory / "config.json").read_text())


logging.basicConfig(level=logging.ERROR)
convert_hf_to_gguf.get_model_class = get_tiny_model_class
ModelBase.load_hparams = staticmethod(read_config)
# The converter recognises only published tokenizers, by their hashes and special tokens.
TextModel.get_vocab_base_pre = lambda model, tokenizer: "gpt-2"
transformers.AutoTokenizer = transformers.PreTrainedTokenizerFast
for request in sys.stdin:
    sys.argv[1:], error_message = json.loads(request), None
    try:
        # An architecture adds its own tensor names to the shared table.
        with mock.patch.dict(gguf.TensorNameMap.block_mappings_cfg), redirect_stdout(sys.stderr):
            convert_hf_to_gguf.main()
    except (Exception, SystemExit):
        error_message = traceback.format_exc()
    print(json.dumps(error_message), flush=True)
