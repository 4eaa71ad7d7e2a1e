"""Train a small OPT from scratch, as a ReLU model whose sparsity is real.

Nothing rewards sparsity: the loss is plain next-token prediction.
"""

import argparse
import math
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import OPTConfig, OPTForCausalLM, PreTrainedTokenizerFast

CONTEXT, BATCH, VOCABULARY = 512, 4, 4096
END = "</s>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("text", type=Path, nargs="+", help="UTF-8 files, a few megabytes in all")
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()

    texts = [path.read_text("utf-8-sig") for path in args.text]
    trainer = ByteLevelBPETokenizer()
    trainer.train_from_iterator(texts, VOCABULARY, special_tokens=[END], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=trainer, eos_token=END)
    tokens = torch.tensor([token for text in texts for token in trainer.encode(text).ids])

    torch.manual_seed(0)
    config = OPTConfig(
        vocab_size=VOCABULARY,
        hidden_size=512,
        ffn_dim=2048,
        num_hidden_layers=6,
        num_attention_heads=8,
        max_position_embeddings=CONTEXT,
        dropout=0.0,
        bos_token_id=0,
        eos_token_id=0,
        pad_token_id=0,
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = OPTForCausalLM(config).to(device).train()
    density: dict[int, float] = {}
    for index, layer in enumerate(model.model.decoder.layers):
        layer.fc1.register_forward_hook(
            lambda _, __, out, index=index: density.update({index: (out[0] > 0).float().mean()})
        )
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=1.5e-3, betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / 100, 0.55 + 0.45 * math.cos(math.pi * step / args.steps)),
    )
    for step in range(args.steps):
        starts = torch.randint(len(tokens) - CONTEXT, (BATCH, 1))
        batch = tokens[starts + torch.arange(CONTEXT)].to(device)
        with torch.autocast(device, torch.bfloat16):
            loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 50 == 0 or step == args.steps - 1:
            firing = " ".join(f"{fraction:.1%}" for fraction in density.values())
            print(f"step {step}: loss {loss.item():.2f}, firing by layer {firing}", flush=True)
    model.half().save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
