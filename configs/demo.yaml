# A small U-ViT on the toy data set, in pixels. It needs no download and learns in minutes on two CPU cores.
run_dir: runs/demo
data: {resolution: 24, scenes: 4096}
encoders: {autoencoder: pixels, clip: scene-words}
model:
  width: 96
  depth: 4
  heads: 4
  patch_size: 4
  mlp_ratio: 2
  text_tokens: 10
  prediction: velocity
  qk_norm: true
  init: scaled
optimizer: {name: muon, lr: 3.0e-3, betas: [0.9, 0.99], warmup_steps: 50, clip_norm: 1.0}
ema: {rate: 0.995}
train:
  steps: 2500
  batch_size: 32
  log_every: 100
  validate_every: 500
  validation_examples: 512
  preview_every: 500
  preview_images: 16
  save_every: 500
evaluation: {metrics: [accuracy, fd_pixels], every: 500, samples: 512, batch_size: 32}
guidance: {w: 0.5}
sampler: {solver: dpmpp_2m, steps: 10}
