# @package _global_
# Four ways to spend twelve turns on making a kernel fast. Add `models=[NAME]` for a real model.
defaults:
  - /models: [optimising]
  - /problems: demo
  - /variants: [refine, best_of_n, beam, evolve]
  - _self_

evaluator:
  compile_baseline: false
  timing_budget_s: 0.5
