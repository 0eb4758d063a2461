# How many operations does the fast recipe save on the flowers? Its checkpoints against those of longer runs.
# See docs/fast-recipe.md.
config: flowers_study
seeds: [0, 1, 2]
settings:
  data: {flip: false, features: []}
variants:
  velocity: {train: {steps: 4000, save_every: 2000}}
  fast:
    model: {prediction: flow, times: logit_normal}
    optimizer: {lr: 8.0e-3, decay_steps: 500}
    train: {steps: 2000}
  paper:
    model: {prediction: noise, init: official, qk_norm: false}
    optimizer: {name: adamw, lr: 6.0e-3, betas: [0.9, 0.9], clip_norm: null}
    train: {steps: 9600, save_every: 2400}
