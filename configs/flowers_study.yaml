# The ground of the studies on the flowers: the data that they need, the starting recipe, and how it is scored.
# Prepare the data with this config. docs/fast-recipe.md and docs/study.md have the commands.
run_dir: runs/flowers_study
compile: true
data:
  path: data/flowers
  resolution: 32
  text_cache: true
  flip: true
  features: [dinov2]
  dinov2: {model: timm/vit_small_patch14_dinov2.lvd142m, grid: 8}
encoders: {autoencoder: pixels, clip: timm/vit_base_patch32_clip_224.openai}
model:
  width: 128
  depth: 4
  heads: 4
  patch_size: 4
  mlp_ratio: 3
  text_tokens: 20
  prediction: velocity
  qk_norm: true
  init: scaled
optimizer: {name: muon, lr: 3.0e-3, betas: [0.9, 0.99], warmup_steps: 50, clip_norm: 1.0}
ema: {rate: 0.997}
train:
  steps: 3000
  batch_size: 32
  precision: bf16  # give fp32 on a CPU without bf16 instructions
  validate_every: 0
  preview_every: 0
  save_every: 500
  trackers: []
evaluation:
  metrics: [fd_resnet, fd_dinov2_112, clip_score]
  dinov2: timm/vit_small_patch14_dinov2.lvd142m
  every: 0
  samples: 512
  batch_size: 32
guidance: {w: 1.0, v: 0.0}
sampler: {solver: dpmpp_2m, steps: 10}
