"""Writes `packages/quax-lora/tests/peft_fixtures/families`, with real PEFT.

Each base is all zeros, so that only its shapes need be stored, and its merged
checkpoint is the update itself.
"""

import json
import tempfile
from pathlib import Path

import peft
import torch
from families import build
from safetensors.numpy import load_file, save_file

FOLDER = Path(__file__).parents[2] / "packages/quax-lora/tests/peft_fixtures/families"
EXPERTS = ["0.mlp.experts.gate_up_proj", "0.mlp.experts.down_proj", "0.mlp.gate.weight"]
CASES = {
    "gpt2": ("gpt2 untied", {"target_modules": ["attn.c_proj", "lm_head"]}),
    "mixtral": ("mixtral", {"target_parameters": EXPERTS}),
    "gpt_oss": ("gpt-oss", {"target_parameters": EXPERTS[:2]}),
    "gemma": ("gemma with vision", {"target_modules": ["0.self_attn.v_proj"]}),
    "vit": ("vit", {"target_modules": ["0.attention.o_proj", "0.mlp.fc2", "q_proj"]}),
    "resnet": (
        "resnet",
        {"target_modules": ["classifier.1"], "modules_to_save": ["normalization"]},
    ),
}


def checkpoint(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return load_file(Path(folder, "model.safetensors"))


for name, (family, options) in CASES.items():
    base, folder = build(family), FOLDER / name
    for x in base.state_dict().values():
        x.zero_()
    shapes = {k: x.shape for k, x in checkpoint(base).items() if x.dtype.kind == "f"}
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=3, **options))
    for key, x in model.state_dict().items():
        if x.is_floating_point() and ("lora_" in key or "modules_to_save" in key):
            x.copy_(torch.randn_like(x))
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    (folder / "base_shapes.json").write_text(json.dumps(shapes) + "\n")
    merged = checkpoint(model.merge_and_unload())
    save_file(
        {k: x for k, x in merged.items() if x.any()}, folder / "merged.safetensors"
    )
