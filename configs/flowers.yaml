# A small U-ViT on real photos at 32×32, in pixels, under Algorithm 1. It trains on two CPU cores in a quarter of an hour.
# docs/your-images.md goes from a folder of captioned images to a report with it.
run_dir: runs/flowers
policy: {name: icfg, p_uncond: 0.1}
data: {path: data/flowers, resolution: 32, text_cache: true}  # without the cache, CLIP would take most of each step
encoders: {autoencoder: pixels, clip: timm/vit_base_patch32_clip_224.openai}
model:
  width: 128
  depth: 4
  heads: 4
  patch_size: 4
  mlp_ratio: 3
  text_tokens: 20
  prediction: flow
  times: logit_normal
  qk_norm: true
  init: scaled
optimizer: {name: muon, lr: 8.0e-3, betas: [0.9, 0.99], warmup_steps: 50, decay_steps: 500, clip_norm: 1.0}
ema: {rate: 0.997, widths: [0.05, 0.1]}
train:
  steps: 2000
  batch_size: 32
  validate_every: 500
  validation_examples: 256
  preview_every: 500
  preview_images: 16
  save_every: 500
evaluation:
  metrics: [fd_dinov2, clip_score, fd_pixels]
  dinov2: timm/vit_small_patch14_dinov2.lvd142m
  every: 1000
  samples: 512
  batch_size: 32
guidance: {w: 2.0}  # the policy decides v
sampler: {solver: dpmpp_2m, steps: 7}
