# What a sweep uses for each section that the user's config does not name.
defaults:
  - models: [careful, repairing, cheating]
  - problems: demo
  - variants: [original]
  - cluster: local
  - _self_

samples: 1
