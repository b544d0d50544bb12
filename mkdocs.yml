site_name: tirx-sync
site_description: Synchronization intrinsics, protocols, checks and a PTX simulator for Apache TVM's TIRx
site_dir: build/site
use_directory_urls: false
hooks: [.ci/site_pages.py]
extra_css: [site.css]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /source/

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 5
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: { warnings: false }
            filters: ["!^_"]
            line_length: 96
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Write a kernel:
      - tutorial.md
      - intrinsics.md
      - protocols.md
      - porting.md
  - Use our kernels:
      - kernels.md
      - multi-gpu.md
  - Test without a GPU:
      - testing.md
      - simulator.md
      - schedules.md
  - Check a whole program:
      - run.md
      - run-torch.md
      - run-cuda.md
  - Understand a finding:
      - debugging.md
      - rules.md
      - races.md
      - glossary.md
  - Weigh the evidence:
      - hardware.md
      - instructions.md
  - Reference:
      - reference/tirx_sync.ptx.md
      - reference/tirx_sync.md
      - reference/tirx_sync.testing.md
      - reference/tirx_sync.sim.md
      - reference/tirx_sync.kernels.md
      - reference/tirx_sync.distributed.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - architecture.md
