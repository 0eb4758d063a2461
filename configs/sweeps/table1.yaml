# Table 1 and Figure 2: guidance strengths and condition spaces.
settings: {guidance: {m: 1.1}, sampler: {solver: pndm, steps: 50}}
grids:
  - {guidance.v: [0], guidance.space: [all], guidance.w: [1, 2, 3, 4, 5]}
  - {guidance.v: [0.25, 0.5, 1], guidance.space: [all, nouns], guidance.w: [1, 2, 3, 4, 5]}
