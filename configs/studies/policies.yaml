# Does Algorithm 1 help? Three policies on the same draws, in the fast recipe, on the flowers. See docs/study.md.
config: flowers_study
seeds: [0, 1, 2]
score: last
settings:
  data: {flip: false, features: []}
  model: {prediction: flow, times: logit_normal}
  optimizer: {lr: 8.0e-3, decay_steps: 500}
  ema: {widths: [0.05, 0.1]}
  train: {steps: 2000}
  guidance: {w: 2.0}
variants:
  cfg: {policy: {name: cfg}}
  icfg: {policy: {name: icfg}}
  proportional: {policy: {name: proportional}}
samplings:  # These are the best of the sweep `guidance` on seed 0. Each takes 20 or 21 network evaluations.
  cfg: {}
  stronger_cfg: {variants: {proportional: {guidance: {w: 3}}}}
  cfg_7_steps:  # This control takes 14. It tells the second-order term from the shorter grid that pays for it.
    variants: {icfg: {sampler: {steps: 7}}, proportional: {sampler: {steps: 7}}}
  second_order:
    variants:
      icfg: {guidance: {v: -0.25}, sampler: {steps: 7}}
      proportional: {guidance: {v: 0.75}, sampler: {steps: 7}}
  papers_sign: {variants: {icfg: {guidance: {v: 0.25}, sampler: {steps: 7}}}}
  inner_scale: {variants: {icfg: {guidance: {beta: 0.9}}}}
  poor_to_good:
    variants:
      cfg: {guidance: {w: 6, beta: 1.15, away_from: 0.85}}
      proportional: {guidance: {w: 6, beta: 1.15, away_from: 0.85}}
