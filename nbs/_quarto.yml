project:
  type: website

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    keep-md: true  # Or Quarto deletes the Markdown twin, which has the name of its own scratch file
    code-overflow: wrap
    grid:
      body-width: 960px  # Fits 100 columns of code
  commonmark:
    variant: +pipe_tables
    wrap: preserve

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 1

metadata-files: [nbdev.yml, sidebar.yml]
