# How few network evaluations are enough? U-ViT's solver at its 50 steps, against other solvers with fewer.
settings: {guidance: {v: 0}}
grids:
  - {sampler.solver: [uvit], sampler.steps: [50, 25]}
  - {sampler.solver: [dpmpp_2m], sampler.steps: [25, 15, 10, 7]}
  - {sampler.solver: [euler, sde], sampler.steps: [10]}
  - {sampler.solver: [heun], sampler.steps: [5]}
