site_name: trainhlo
site_dir: build/site
strict: true
use_directory_urls: false
hooks: [tools/site_hooks.py]
validation: {anchors: warn, omitted_files: warn}
not_in_nav: /source/
theme:
  name: material
  font: false  # no request to another host
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
extra_css: [site.css]
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences, toc: {permalink: true}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members: false
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
            inherited_members: true
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, warn_unknown_params: false}
nav:
  - Home: index.md
  - Tutorial: [tutorial/1-train.md, tutorial/2-runtime.md, tutorial/3-exporter.md]
  - How-to:
      - how-to/install.md
      - how-to/jit.md
      - how-to/frameworks.md
      - how-to/finetuning.md
      - how-to/scaling.md
      - how-to/recipes.md
      - how-to/export.md
      - how-to/jobs.md
      - how-to/your-runtime.md
      - how-to/debugging.md
      - how-to/troubleshooting.md
      - how-to/contributing.md
  - Reference:
      - reference/api.md
      - reference/exporting.md
      - reference/coverage.md
      - reference/composites.md
      - reference/format.md
      - reference/rewrites.md
      - reference/performance.md
      - changelog.md
  - Explanation: [explanation/architecture.md, explanation/trust.md, explanation/routes.md]
