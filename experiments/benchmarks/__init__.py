"""Timing the entry points beside the official U-ViT code, on random weights."""
