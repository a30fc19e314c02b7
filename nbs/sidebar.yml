# The site has these pages and no others. The other notebooks in api/ are internals.
website:
  sidebar:
    collapse-level: 2
    contents:
      - index.ipynb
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
          - manual/life_of_a_fit.ipynb
          - api/check.ipynb
          - manual/from_fastai.ipynb
          - manual/how_it_works.ipynb
          - manual/history_format.ipynb
          - manual/benchmarks.ipynb
          - changelog.ipynb
      - section: Reference
        contents:
          - api/all.ipynb
          - section: Gathering
            contents:
              - api/gathering/gather.ipynb
              - api/gathering/merge.ipynb
              - api/gathering/torch_metric.ipynb
              - api/gathering/evaluate.ipynb
              - api/gathering/metric_columns.ipynb
              - api/gathering/cache.ipynb
          - section: Metrics
            contents:
              - api/metrics/stream.ipynb
              - api/metrics/counts.ipynb
              - api/metrics/overlap.ipynb
              - api/metrics/table.ipynb
              - api/metrics/confusion.ipynb
              - api/metrics/curves.ipynb
              - api/metrics/operating_point.ipynb
              - api/metrics/calibration.ipynb
              - api/metrics/regression.ipynb
          - section: Control
            contents:
              - api/control/early_stopping.ipynb
              - api/control/save_model.ipynb
              - api/control/reduce_lr.ipynb
              - api/control/tracker.ipynb
              - api/control/stop.ipynb
              - api/control/terminate_on_nan.ipynb
              - api/checkpoint/checkpoint.ipynb
              - api/control/rank_zero.ipynb
              - api/launch/launch.ipynb
              - api/control/lr_find.ipynb
          - section: Recording
            contents:
              - api/recording/logger.ipynb
              - api/recording/history.ipynb
              - api/recording/plots.ipynb
              - api/recording/named_run.ipynb
              - api/recording/runs.ipynb
              - api/recording/validate_every.ipynb
              - api/recording/validate_on.ipynb
              - api/recording/training_stats.ipynb
              - api/recording/log_rows.ipynb
              - api/recording/columns.ipynb
          - api/reports/report.ipynb
          - section: Diagnostics
            contents:
              - api/watchdog/watchdog.ipynb
              - api/profiling/memory.ipynb
              - api/profiling/holders.ipynb
              - api/profiling/trace.ipynb
              - api/profiling/timer.ipynb
          - section: For your own callback
            contents:
              - api/loop/callback.ipynb
              - api/ranks/ranks.ipynb
