# Which guidance suits a policy? Every cell takes 20 or 21 network evaluations. See docs/study.md.
settings: {guidance: {w: 2, v: 0}, sampler: {solver: dpmpp_2m, steps: 10}}
grids:
  - {guidance.w: [0.5, 1, 2, 3, 5]}
  - {guidance.w: [1, 2], guidance.v: [-0.75, -0.25, 0.25, 0.75], sampler.steps: [7]}
  - {guidance.v: [-0.4], guidance.second_order_interval: [[0, 0.5], [0.5, 1]], sampler.steps: [8]}
  - {guidance.beta: [0.8, 0.85, 0.9, 1.1, 1.2, 1.25]}
  - {guidance.interval: [[0, 0.67], [0.3, 1]], sampler.steps: [12]}
  - {guidance.w: [0], guidance.beta: [0.7, 0.85, 1.15, 1.3], sampler.steps: [20]}
  - {guidance.w: [3, 6], guidance.beta: [1.15], guidance.away_from: [0.85]}
  - {guidance.w: [3], guidance.beta: [0.9], guidance.away_from: [1.1]}
  - {guidance.w: [6], guidance.beta: [0.85], guidance.away_from: [1.15]}
  - {guidance.w: [1.5], guidance.earlier_step: [500], guidance.away_from: [null, 0]}
  - {guidance.w: [2.5], guidance.earlier_step: [1000], guidance.away_from: [0]}
