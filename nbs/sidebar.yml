# The site has these pages and no others. The other notebooks in api/ are internals.
website:
  sidebar:
    collapse-level: 2
    contents:
      - index.ipynb
      - tutorial.ipynb
      - section: Guides
        contents:
          - guides/metric_differs.ipynb
          - guides/early_stopping_hangs.ipynb
          - guides/preempted.ipynb
          - guides/sweeps.ipynb
          - guides/long_epochs.ipynb
          - guides/memory_grows.ipynb
          - guides/slow_validation.ipynb
          - guides/curves_out_of_memory.ipynb
          - guides/is_it_better.ipynb
          - guides/history.ipynb
          - guides/experiment_trackers.ipynb
          - guides/notebook_gpus.ipynb
          - guides/own_callback.ipynb
      - section: Manual
        contents:
          - api/check.ipynb
          - manual/from_fastai.ipynb
          - manual/formats.ipynb
          - manual/benchmarks.ipynb
          - changelog.ipynb
      - section: Reference
        contents:
          - api/all.ipynb
          - section: Gathering
            contents:
              - api/gathering/gather.ipynb
              - api/gathering/merge.ipynb
              - api/gathering/metric_columns.ipynb
              - api/gathering/cache.ipynb
          - section: Metrics
            contents:
              - api/metrics/stream.ipynb
              - api/metrics/counts.ipynb
              - api/metrics/curves.ipynb
              - api/metrics/regression.ipynb
          - section: Control
            contents:
              - api/control/tracker.ipynb
              - api/control/stop.ipynb
              - api/checkpoint/checkpoint.ipynb
              - api/control/rank_zero.ipynb
              - api/launch/launch.ipynb
          - section: Recording
            contents:
              - api/recording/history.ipynb
              - api/recording/named_run.ipynb
              - api/recording/validate_every.ipynb
              - api/recording/log_rows.ipynb
              - api/recording/columns.ipynb
          - api/reports/report.ipynb
          - section: Diagnostics
            contents:
              - api/watchdog/watchdog.ipynb
              - api/profiling/memory.ipynb
              - api/profiling/timer.ipynb
          - section: For your own callback
            contents:
              - api/loop/callback.ipynb
              - api/ranks/ranks.ipynb
