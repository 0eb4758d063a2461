# One seed of each lever on the flowers, at equal operations, and the paper's recipe at four rates.
# See docs/fast-recipe.md.
config: flowers_study
seeds: [0]
score: last
settings:
  data: {flip: false, features: []}
  train: {steps: 2000}
variants:
  velocity: {}
  velocity_decay: {optimizer: {decay_steps: 1000}}
  velocity_repa:  # This one has equal steps, so the teacher's operations come on top.
    data: {features: [dinov2]}
    loss: {terms: [denoising, repa], repa: {projector_width: 128}}
  flow: {model: {prediction: flow}}
  logit: {model: &logit {prediction: flow, times: logit_normal}}
  logit_less_noise: {model: {prediction: flow, times: logit_normal, logit_mean: -0.7}}
  logit_flip: {model: *logit, data: {flip: true}}
  logit_dropout: {model: {prediction: flow, times: logit_normal, dropout: 0.1}}
  logit_batch_16: {model: *logit, train: {batch_size: 16, steps: 3460}}
  logit_rate: {model: *logit, optimizer: {lr: 8.0e-3}}
  logit_rate_decay: {model: *logit, optimizer: {lr: 8.0e-3, decay_steps: 500}}
  paper_6e-4:
    model: &paper {prediction: noise, init: official, qk_norm: false}
    optimizer: {name: adamw, lr: 6.0e-4, betas: [0.9, 0.9], clip_norm: null}
    train: {steps: 2400}
  paper_2e-3:
    model: *paper
    optimizer: {name: adamw, lr: 2.0e-3, betas: [0.9, 0.9], clip_norm: null}
    train: {steps: 2400}
  paper_6e-3:
    model: *paper
    optimizer: {name: adamw, lr: 6.0e-3, betas: [0.9, 0.9], clip_norm: null}
    train: {steps: 2400}
  paper_1.5e-2:
    model: *paper
    optimizer: {name: adamw, lr: 1.5e-2, betas: [0.9, 0.9], clip_norm: null}
    train: {steps: 2400}
