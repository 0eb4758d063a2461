# Table 3: the number of steps.
settings: {guidance: {w: 2, v: 0.25, m: 1.1}, sampler: {solver: pndm}}
grids:
  - {guidance.space: [all, nouns], sampler.steps: [10, 20, 30, 40, 50]}
