"""Convert checkpoints into stores.

The pipeline is `resolve` -> `source` -> `table_planning` -> `table_specs` -> `update`, and
`convert` drives it. `formats`, `gguf`, `tokenizer` and `families` read a checkpoint, and `hub`
fetches one.
"""
