site_name: capsight
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from another site.
extra_css: [site.css]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - How to:
      - how-to/install.md
      - how-to/data.md
      - how-to/adapt.md
      - how-to/train.md
      - how-to/evaluate.md
      - how-to/tune.md
      - how-to/promote.md
      - how-to/serve.md
      - how-to/production.md
      - how-to/gpu.md
      - how-to/cluster.md
      - how-to/team.md
      - changelog.md
  - Glossary: glossary.md
  - Reference:
      - reference/commands.md
      - reference/parameters.md
      - reference/python.md
      - reference/python-notes.md
      - reference/formats.md
      - reference/data.md
      - reference/audit.md
      - reference/models.md
      - reference/adapting.md
      - reference/evaluation.md
      - reference/weights.md
      - reference/pipeline.md
      - reference/runs.md
      - reference/faults.md
      - reference/gpu.md
      - reference/scale.md
      - reference/team.md
      - reference/releasing.md
      - reference/production.md
      - reference/service.md
      - reference/plugins.md
      - reference/stability.md
      - reference/results.md
      - reference/speed.md
  - Development: development.md
