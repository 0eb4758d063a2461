# The whole COCO job at 256×256 with the real encoders, in a size for a CPU: a small U-ViT memorizes about 100 photos.
# Prepare them with --limit 96. Samples of training captions should then show their photos. See docs/training.md.
run_dir: runs/coco256_cpu
compile: true
policy: {name: icfg, p_uncond: 0.1}
data: {path: data/coco256_cpu, resolution: 256, text_cache: true}
model:
  width: 192
  depth: 4
  heads: 3
  patch_size: 4
  mlp_ratio: 3
  text_tokens: 16
  prediction: flow
  times: logit_normal
  logit_mean: 0.5  # The caption decides the image at high noise levels.
  qk_norm: true
  init: scaled
optimizer: {name: muon, lr: 6.0e-3, betas: [0.9, 0.99], warmup_steps: 50, decay_steps: 1000, clip_norm: 1.0}
ema: {rate: 0.99}
train: {steps: 3000, batch_size: 32, validate_every: 1000, validation_examples: 64, preview_every: 0, save_every: 1000}
# Decoding one image takes seconds on a CPU. So few samples exercise the scoring, and give no usable distance.
evaluation:
  metrics: [clip_score, fd_dinov2]
  dinov2: timm/vit_small_patch14_dinov2.lvd142m
  every: 1000
  samples: 8
  batch_size: 2
guidance: {w: 1.0}
sampler: {solver: dpmpp_2m, steps: 10}
