"""Added tokens, which are matched literally in text, with llama.cpp's corrections."""

from dataclasses import dataclass

from gguf import TokenType

# Files often give these the wrong type, and name only one end token, so their text decides.
_END_TOKENS = """
    <|eot_id|> <|eom_id|> <|end_of_text|> <|im_end|> <|endoftext|> <|end|> <|return|> <|call|>
    <|flush|> <|calls|> <end_of_turn> <end_of_utterance> </s> <eos> <turn|> <|tool_response>
    <EOT> _<EOT> [EOT] [EOS] [e~[ <\uff5cend▁of▁sentence\uff5c>
"""
_HARMONY = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
# Fill-in-the-middle: the settings that may name a role's token, and else its known texts.
_FIM_TOKENS = {
    ("fim_pre", "prefix"): "<|fim_prefix|> <fim-prefix> <fim_prefix> <\uff5cfim▁begin\uff5c> "
    "<PRE> ▁<PRE> <|code_prefix|> <|prefix|>",
    ("fim_suf", "suffix"): "<|fim_suffix|> <fim-suffix> <fim_suffix> <\uff5cfim▁hole\uff5c> "
    "<SUF> ▁<SUF> <|code_suffix|> <|suffix|>",
    ("fim_mid", "middle"): "<|fim_middle|> <fim-middle> <fim_middle> <\uff5cfim▁end\uff5c> "
    "<MID> ▁<MID> <|code_middle|> <|middle|>",
    ("fim_pad",): "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    ("fim_rep",): "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    ("fim_sep",): "<|file_sep|>",
}
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_KEEP_SPACES_IN_PHI3 = ("<unk>", "<s>", "<|endoftext|>")


@dataclass(frozen=True)
class AddedTokens:
    special: dict[str, bool]  # for each added token, whether decoding omits it
    end_tokens: list[int]

    def get_rstrip_tokens(self, model_name: str) -> list[str]:
        """Return the tokens that strip trailing spaces. GGUF has no such key: use the name."""
        if not any(name in model_name.lower() for name in ("phi-3", "phi3")):
            return []
        return [token for token in self.special if token not in _KEEP_SPACES_IN_PHI3]


def find_added_tokens(
    vocabulary: dict[str, int], token_types: list[int], roles: dict[str, int]
) -> AddedTokens:
    """Classify the tokens of `vocabulary`. `roles` maps names such as `eos` to token ids."""
    added_types = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
    special = {
        token: token_types[token_id] != TokenType.USER_DEFINED
        for token, token_id in vocabulary.items()
        if token_types[token_id] in added_types
    }
    roles = dict(roles)
    for names, spellings in _FIM_TOKENS.items():
        matches = [token for token in spellings.split() if token in vocabulary]
        if matches and not roles.keys() & names:
            special[matches[0]], roles[names[0]] = True, vocabulary[matches[0]]
    end_texts = [token for token in _END_TOKENS.split() if token in vocabulary]
    special |= {token: True for token in (*end_texts, *_HARMONY) if token in vocabulary}
    end_ids = {vocabulary[token] for token in end_texts}
    end_ids |= {roles[name] for name in _END_ROLES if name in roles}
    if {"<|call|>", "<|calls|>"} & {*end_texts} and {"<|return|>", "<|flush|>"} & {*end_texts}:
        end_ids.discard(vocabulary.get("<|end|>", -1))  # there it ends a part of the reply
    if "<|tool_response>" in end_texts and "</s>" in end_texts:  # in Gemma's vocabulary it is HTML
        end_ids.discard(vocabulary["</s>"])
        del special["</s>"]
    return AddedTokens(special, sorted(end_ids))
