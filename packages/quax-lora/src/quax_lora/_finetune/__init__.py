"""The command `quax-lora finetune`. It calls only `quax_lora`'s public functions."""
