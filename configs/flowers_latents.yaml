# The studies' small U-ViT on the 8×8 latents of photos at 64×64. It has as many tokens as on pixels at 32×32.
extends: flowers_study
run_dir: runs/flowers_latents
data: {path: data/flowers_latents, resolution: 64, flip: false, features: []}
encoders: {autoencoder: stabilityai/sd-vae-ft-ema, latent_scale: 0.23010}
model: {patch_size: 1}
