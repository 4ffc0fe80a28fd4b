"""Print PEFT's and transformers' loss and answer on the chat that a run held out.

Usage: python compare_run.py OUT, after `quax-lora finetune --merged --out OUT` on
docs/examples/chats.jsonl. They should be what that command printed last.
"""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers

CHATS = Path(__file__).parents[2] / "docs/examples/chats.jsonl"


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")


@torch.no_grad()
def main(out):
    name = peft.PeftConfig.from_pretrained(out / "adapter").base_model_name_or_path
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "merged")
    question, answer = json.loads(CHATS.read_text().splitlines()[-1])["messages"]
    prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True)
    prompt = prompt["input_ids"]
    answer = tokenizer.encode(answer["content"], add_special_tokens=False)
    answer += [tokenizer.eos_token_id]
    labels = torch.tensor([[-100] * len(prompt) + answer])
    models = {
        "PEFT": peft.PeftModel.from_pretrained(load(name), out / "adapter"),
        "merged/": load(out / "merged"),
    }
    for label, model in models.items():
        loss = model(torch.tensor([prompt + answer]), labels=labels).loss
        tokens = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=48)
        sample = tokenizer.decode(tokens[0, len(prompt) :], skip_special_tokens=True)
        print(f"{label}: held-out loss {loss:.3f}, {sample!r}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
