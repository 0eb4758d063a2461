# Algorithm 1 at U-ViT-S/2's size, in the recipe that won on the flowers, with REPA and flips for a long run.
# It aims to beat U-ViT-S/2's FID of 5.95 in four H100 hours. Neither that FID nor that time has been measured.
# Prepare the data with this config. docs/fast-recipe.md gives the reason for each setting.
run_dir: runs/coco256_fast
seed: 1234
policy: {name: icfg, p_uncond: 0.1}
data: {path: data/coco256, resolution: 256, flip: true, features: [dinov2]}
encoders:
  autoencoder: stabilityai/sd-vae-ft-ema
  clip: timm/vit_large_patch14_clip_224.openai
  latent_scale: 0.23010
model:
  width: 512
  depth: 12
  heads: 8
  patch_size: 2
  mlp_ratio: 4
  text_tokens: 31
  prediction: flow
  times: logit_normal
  qk_norm: true
  init: scaled
loss: {terms: [denoising, repa]}
optimizer: {name: muon, lr: 1.0e-3, betas: [0.9, 0.99], warmup_steps: 1000, decay_steps: 37500, clip_norm: 1.0}
ema: {rate: 0.9999, warmup: true, widths: [0.05, 0.1]}
train: {steps: 150000, batch_size: 256, save_every: 12500}
evaluation:
  metrics: [fid, kid, fd_dinov2, clip_score]
  fid_mode: legacy_pytorch
  every: 25000
  samples: 10000
  final_samples: 30000  # the sample count of U-ViT's published FID
guidance: {w: 1.0}  # the policy decides v
sampler: {solver: dpmpp_2m, steps: 20}
