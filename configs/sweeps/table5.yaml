# Table 5: the cost of the second-order term, and its restriction to the middle steps.
settings: {guidance: {w: 2, m: 1.1, space: all}, sampler: {solver: pndm, steps: 50}}
grids:
  - {guidance.v: [0]}
  - {guidance.v: [0.25], guidance.second_order_interval: [[0, 1], [0.2, 0.8]]}
