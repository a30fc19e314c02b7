project:
  output-dir: _docs

website:
  title: "fastai_distmetrics"
  site-url: "/"
  description: "fastai callbacks for exact metrics, shared decisions and lossless histories on any number of ranks"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
