from .uvit import UViT as UViT
