# The whole job in seconds, with no download. It learns nothing of use; it shows that a set-up works.
# Its encoders accept any photo and caption.
run_dir: runs/smoke
data: {resolution: 16, scenes: 64}
encoders: {autoencoder: pixels, clip: scene-words}
model: {width: 32, depth: 2, heads: 2, patch_size: 4, mlp_ratio: 2, text_tokens: 16}
optimizer: {lr: 2.0e-3, warmup_steps: 5, clip_norm: 1.0}
train:
  steps: 20
  batch_size: 8
  log_every: 5
  validate_every: 10
  validation_examples: 16
  preview_every: 10
  preview_images: 4
  save_every: 10
  trackers: []
evaluation: {metrics: [fd_pixels], every: 10, samples: 16, batch_size: 8}
sampler: {steps: 6}
