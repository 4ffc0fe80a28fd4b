"""All that imports torch. Nothing imports this folder until it is needed."""
