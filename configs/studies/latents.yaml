# The three recipes of recipe.yaml once more, on a VAE's latents, at equal operations. See docs/fast-recipe.md.
config: flowers_latents
seeds: [0]
score: last
settings:
  train: {steps: 2000}
variants:
  velocity: {}
  fast:
    model: {prediction: flow, times: logit_normal}
    optimizer: {lr: 8.0e-3, decay_steps: 500}
  paper:
    model: {prediction: noise, init: official, qk_norm: false}
    optimizer: {name: adamw, lr: 6.0e-3, betas: [0.9, 0.9], clip_norm: null}
    train: {steps: 2400}
