"""The method on one device: blocks, windows, KV caches, prompts over time and stages."""
