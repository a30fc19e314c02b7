website:
  sidebar:
    contents:
      - index.ipynb
      - section: Guides
        contents:
          - guides/metric_differs.ipynb
          - guides/early_stopping_hangs.ipynb
          - guides/curves_out_of_memory.ipynb
          - guides/slow_validation.ipynb
          - guides/memory_grows.ipynb
          - guides/history.ipynb
          - guides/notebook_gpus.ipynb
      - section: Manual
        contents:
          - manual/from_fastai.ipynb
          - manual/how_it_works.ipynb
          - manual/history_format.ipynb
          - manual/benchmarks.ipynb
      - section: Reference
        contents:
          - api/all.ipynb
          - api/gathering/gather.ipynb
          - api/gathering/merge.ipynb
          - api/gathering/torch_metric.ipynb
          - api/metrics/stream.ipynb
          - api/metrics/counts.ipynb
          - api/metrics/curves.ipynb
          - api/control/tracker.ipynb
          - api/control/decisions.ipynb
          - api/control/stop.ipynb
          - api/control/lr_find.ipynb
          - api/diagnostics/memory.ipynb
          - api/diagnostics/timer.ipynb
          - api/gathering/cache.ipynb
          - api/recording/columns.ipynb
          - api/recording/logger.ipynb
          - api/recording/history.ipynb
          - api/recording/plots.ipynb
      - section: Internals
        contents:
          - api/core/nested.ipynb
          - api/core/comm.ipynb
          - api/core/loop.ipynb
          - api/gathering/shard.ipynb
          - api/gathering/pool.ipynb
          - api/recording/cells.ipynb
          - api/recording/rows.ipynb
          - api/recording/console.ipynb
          - api/recording/sheets.ipynb
          - api/recording/store.ipynb
          - api/diagnostics/probes.ipynb
          - api/metrics/tally.ipynb
          - api/metrics/bins.ipynb
          - api/moved.ipynb
