# U-ViT-S/2 on the latents of a few thousand photos at 256×256, for one GPU: Algorithm 1 in the fast recipe.
# It has not been trained to its end, so its length and rate are a starting point. See docs/your-images.md.
extends: coco256_fast
run_dir: runs/flowers256
seed: 0
data: {path: data/flowers256}
model: {text_tokens: 39}
optimizer: {warmup_steps: 500, decay_steps: 10000}
ema: {rate: 0.999}
train: {steps: 40000, batch_size: 64, validate_every: 1000, preview_every: 1000, preview_images: 16, save_every: 5000}
# So few held-out photos cannot carry FID's 2,048 features. The small DINOv2 has 384.
evaluation:
  metrics: [fd_dinov2, clip_score]
  dinov2: timm/vit_small_patch14_dinov2.lvd142m
  every: 5000
  samples: 2000
