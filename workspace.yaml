load_from:
  - python_module: speedrun_assets
