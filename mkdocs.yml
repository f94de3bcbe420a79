site_name: jaxscvi
site_description: scVI in JAX
strict: true
theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from elsewhere.
extra_css: [style.css]
exclude_docs: |
  templates/
  /typeset.py
hooks: [docs/typeset.py]
markdown_extensions: [tables, fenced_code, {toc: {permalink: true}}]
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}
plugins:
  - search
  - mkdocstrings:
      custom_templates: docs/templates
      handlers:
        python:
          options:
            docstring_style: numpy
            separate_signature: true
            # The docstrings leave types to the signature.
            docstring_options: {warnings: false}
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3
            filters: ["!^_", "!^from_contents$"]
nav:
  - Install: index.md
  - Guides:
      - guide.md
      - command.md
      - differential-expression.md
      - annotation.md
      - proteins.md
      - doublets.md
      - loadings.md
      - scale.md
      - accelerators.md
      - jax.md
      - adding-a-model.md
      - from-scvi-tools.md
  - Reference:
      - benchmarks.md
      - model.md
      - api.md
      - saved-models.md
      - limits.md
      - code.md
