# Appendix D.2: LoRA of rank 4 on Stable Diffusion 1.5's attention, Adam at 1e-4, 300 epochs of 30 images in eights.
# The autoencoder, the resolution and the prediction come from the model itself.
run_dir: runs/sd15_lora
data: {path: data/sd15_thirty}
model: {stable_diffusion: stable-diffusion-v1-5/stable-diffusion-v1-5, lora_rank: 4}
policy: {name: icfg, p_uncond: 0.1}
optimizer: {lr: 1.0e-4, betas: [0.9, 0.999], weight_decay: 0, warmup_steps: 0}
ema: {rate: 0}
train:
  steps: 1125
  batch_size: 8
  log_every: 25
  validate_every: 375
  validation_examples: 128
  preview_every: 375
  preview_images: 4
  save_every: 375
compile: false  # so short a run would not win back the time
evaluation: {metrics: [], batch_size: 10}
guidance: {w: 2, v: 0}  # the study behind the policies' own v did not cover fine-tuning
sampler: {solver: pndm, steps: 50}
