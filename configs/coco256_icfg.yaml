# Table 4's ICFG row: U-ViT-S/2 on COCO 2014 with the official U-ViT settings and Algorithm 1.
run_dir: runs/coco256_icfg
seed: 1234
policy: {name: icfg, p_uncond: 0.1}
data: {path: data/coco256, resolution: 256}
encoders:
  autoencoder: stabilityai/sd-vae-ft-ema
  clip: timm/vit_large_patch14_clip_224.openai
  latent_scale: 0.23010
model: {width: 512, depth: 12, heads: 8, patch_size: 2, mlp_ratio: 4, text_tokens: 77, prediction: noise}
optimizer: {lr: 2.0e-4, betas: [0.9, 0.9], weight_decay: 0.03, warmup_steps: 5000}
ema: {rate: 0.9999, warmup: false}
train: {steps: 800000, batch_size: 256, save_every: 50000}
evaluation:
  metrics: [fid, kid, fd_dinov2, clip_score]
  fid_mode: legacy_pytorch
  every: 50000
  samples: 10000
guidance: {w: 1.0, v: 0.0}
sampler: {solver: uvit, steps: 50}
