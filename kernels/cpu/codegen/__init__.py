"""Code generation: vector primitives, CPU targets and the unpacker of quantised weights."""
