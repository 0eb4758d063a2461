# A check of the whole chain with the real encoders: a small U-ViT learns eight photos by heart, in minutes on a CPU.
# Prepare them with --limit 8. Each training caption should then bring back its own photo.
run_dir: runs/memorise
data: {path: data/eight}
model: {width: 128, depth: 4, heads: 4, patch_size: 4, mlp_ratio: 2, text_tokens: 20, prediction: velocity, init: scaled}
optimizer: {name: muon, lr: 3.0e-3, betas: [0.9, 0.99], warmup_steps: 50, clip_norm: 1.0}
ema: {rate: 0.99}
train: {steps: 1500, batch_size: 16, validate_every: 0, preview_every: 0, trackers: []}
evaluation: {metrics: []}
sampler: {steps: 20}
