site_name: keras_reg
site_description: Regularization for Keras 3, inside the compiled training step.
site_dir: build/manual
use_directory_urls: false
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Quickstart: index.md
  - Guides:
      - From symptom to method: symptoms.md
      - Method cards: methods.md
      - Recipes and tuning: recipes.md
      - Saving and export: saving.md
      - Moving from keras-cv: keras-cv.md
      - Examples: examples.md
  - Topics:
      - regularize: regularize.md
      - Augmentation: augmentation.md
      - Segmentation masks: masks.md
      - Data pipelines: data.md
      - Mixing: mixing.md
      - Stochastic depth: depth.md
      - Noise: noise.md
      - Penalties: penalties.md
      - Loss and decay: training.md
      - Early stopping: stopping.md
      - Calibration: calibration.md
      - The report: diagnostics.md
      - Several devices: devices.md
  - Reference:
      - API: api.md
      - Evidence: evidence.md
      - Speed and sparsity: performance.md
      - Architecture: architecture.md
