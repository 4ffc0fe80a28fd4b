"""The benchmark's training step in PEFT: one step, and its loss, per line of input."""

import sys

import peft
import torch
import transformers

config = transformers.GPT2Config(
    n_layer=6, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, use_cache=False
)
adapter = peft.LoraConfig(
    r=8, lora_alpha=16, target_modules=["c_attn", "c_proj", "c_fc"], fan_in_fan_out=True
)
model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), adapter)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)
tokens = torch.randint(config.vocab_size, (2, 65))

for _ in sys.stdin:
    logits = model(tokens[:, :-1]).logits
    loss = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), tokens[:, 1:].ravel()
    )
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item(), flush=True)
