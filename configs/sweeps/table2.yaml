# Table 2: the middle point.
settings: {guidance: {w: 2, v: 0.5, space: all}, sampler: {solver: pndm, steps: 50}}
grids:
  - {guidance.m: [0.5, 0.8, 0.9, 1.05, 1.1, 1.2]}
