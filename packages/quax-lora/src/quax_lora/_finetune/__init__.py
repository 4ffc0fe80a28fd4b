"""The command `quax-lora finetune`. It uses only the public names of `quax_lora`."""
