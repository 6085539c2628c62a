site_name: GuideLoom
site_description: A dataset engine for training models
strict: true
validation: { omitted_files: warn, anchors: warn, unrecognized_links: warn }

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - index.md
  - Pre-training:
      - building.md
      - foreign-data.md
      - selecting.md
      - packing.md
      - mixing.md
      - runs.md
      - recipes.md
  - Fine-tuning:
      - fine-tuning.md
      - chat.md
  - Other data:
      - other-data.md
      - storage.md
  - Any training:
      - loading.md
      - looking.md
      - transforms.md
      - frameworks.md
      - trainer.md
      - remote.md
  - Other loaders:
      - choosing-a-loader.md
      - record-loader.md
      - text-pipeline.md
      - config-loader.md
  - Reference:
      - cli.md
      - api.md
      - extending.md
      - format.md
      - checkpoints.md
      - performance.md
      - compatibility.md
      - architecture.md

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            inherited_members: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_", "^__(getitems?|iter|len)__$"]
            extensions: [tools/plain_signatures.py]
